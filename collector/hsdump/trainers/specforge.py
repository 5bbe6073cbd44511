"""SGLang's SpecForge. Its layer ids count blocks from 0."""

from pathlib import Path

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


class SpecForgeTrainer(VocabTrainer):
    name = "specforge"
    formats = ("specforge", "specforge-dflash")

    def advise(self, root: Path, settings: DumpSettings, sizes: Sizes) -> Advice:
        ids, notes = block_ids(settings, "SpecForge")
        if settings.format == "specforge":
            strategy, key = "eagle3", "eagle_config.eagle_aux_hidden_state_layer_ids"
            notes.append(f"Its draft config must have {key} = {ids}.")
        else:
            strategy, key = "dflash", "dflash_config.target_layer_ids"
            notes.append(f"Its draft config must have {key} = {ids}.")
            notes.append("Leave model.draft_num_hidden_layers unset: it replaces those ids.")
            others = "domino or dspark" if settings.final_state else "domino"
            notes.append(f"The strategy can also be {others}.")
            if barely_trained := int((sizes.num_trained < 2).sum()):
                notes.append(
                    "Warning: SpecForge stops at a conversation without two consecutive trained "
                    f"tokens, and this dump has at least {barely_trained:,}. Leave such rows out."
                )
        overrides = [
            f"model.target_model_path={settings.model}",
            f"data.hidden_states_path={root}",
            f"data.max_length={settings.max_seq_len}",
            f"training.strategy={strategy}",
        ]
        lead = "Train with `specforge train -c CONFIG` and these overrides:"
        return Advice(lead, [[override] for override in overrides], notes)

    def vocabulary_files(
        self, vocabulary: DraftVocabulary, folder: Path, *, in_own_dump: bool
    ) -> tuple[dict[Path, bytes], Advice]:
        size = len(vocabulary.token_ids)
        path = folder / f"vocab-mapping-{size}.pth"
        advice = Advice(
            "Add this to SpecForge's overrides:",
            [[f"model.vocab_mapping_path={path}"]],
            [f"Its draft config must have draft_vocab_size = {size}."],
        )
        mapping = {"d2t": torch.from_numpy(vocabulary.d2t), "t2d": torch.from_numpy(vocabulary.t2d)}
        return {path: torch_bytes(mapping)}, advice
