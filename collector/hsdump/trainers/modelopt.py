"""NVIDIA's ModelOpt. Its layer ids count blocks from 0."""

import json
import re
import shlex
from pathlib import Path

from hsdump.core.layers import DFLASH_LAYERS
from hsdump.core.lazy import torch
from hsdump.dump.settings import DumpSettings
from hsdump.trainers.base import (
    Advice,
    DraftVocabulary,
    Sizes,
    VocabTrainer,
    block_ids,
    torch_bytes,
)


class ModelOptTrainer(VocabTrainer):
    name = "modelopt"
    formats = ("modelopt",)

    def advise(self, root: Path, settings: DumpSettings, sizes: Sizes) -> Advice:
        longest = int(sizes.num_tokens.max(initial=0))
        ids, notes = block_ids(settings, "ModelOpt")
        eagle = [f"eagle.eagle_architecture_config.eagle_aux_hidden_state_layer_ids={ids}"]
        dflash = [
            f"dflash.dflash_architecture_config.target_layer_ids={ids}",
            f"dflash.dflash_architecture_config.num_hidden_layers={len(settings.layers)}",
        ]
        recipe = "eagle3.yaml"
        if not settings.layers:
            layers = ["eagle.eagle_architecture_config.use_aux_hidden_state=false"]
        elif len(settings.layers) == DFLASH_LAYERS:
            recipe, layers = "dflash.yaml", dflash
            notes.append(f"With eagle3.yaml, replace the last two by: {shlex.join(eagle)}")
        else:
            layers = eagle
            notes.append(f"With dflash.yaml, replace the last one by: {shlex.join(dflash)}")
        notes.append(
            "ModelOpt pads every conversation to training_seq_len; "
            f"the longest has {longest:,} tokens."
        )
        overrides = [
            f"model.model_name_or_path={_yaml_text(settings.model)}",
            f"data.offline_data_path={_yaml_text(str(root))}",
            "training.answer_only_loss=true",  # without it the mask is ignored
            f"training.training_seq_len={settings.max_seq_len}",
            *layers,
        ]
        lead = f"Train with ModelOpt's recipe {recipe} and these overrides:"
        return Advice(lead, [[override] for override in overrides], notes)

    def vocabulary_files(
        self, vocabulary: DraftVocabulary, folder: Path, *, in_own_dump: bool
    ) -> tuple[dict[Path, bytes], Advice]:
        size = len(vocabulary.token_ids)
        path = folder / f"d2t-{size}.pth"  # ModelOpt would take a .pt file for a sample
        flags = [
            [f"data.draft_vocab_cache={_yaml_text(str(path))}"],
            [f"eagle.eagle_architecture_config.draft_vocab_size={size}"],
        ]
        advice = Advice("Add these to ModelOpt's overrides:", flags)
        return {path: torch_bytes(torch.from_numpy(vocabulary.d2t))}, advice


def _yaml_text(text: str) -> str:
    """ModelOpt reads each override's value as YAML."""
    return (
        text if re.fullmatch(r"[\w./-]*/[\w./-]*", text) else json.dumps(text, ensure_ascii=False)
    )
