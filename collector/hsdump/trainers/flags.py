"""What to tell each trainer about a dump, in its own names and its own numbering of layers."""

import json
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from hsdump.core.model_facts import DFLASH_LAYERS
from hsdump.dump.settings import DumpSettings


@dataclass(frozen=True)
class Advice:
    lead: str
    flags: list[list[str]] = field(default_factory=list)  # shell words, grouped by setting
    notes: list[str] = field(default_factory=list)

    @property
    def words(self) -> list[str]:
        return [word for group in self.flags for word in group]

    def text(self) -> str:
        command = " \\\n".join(f"    {shlex.join(group)}" for group in self.flags)
        return "\n".join(filter(None, [self.lead, command, *self.notes]))


def advise(root: Path, settings: DumpSettings, lengths: np.ndarray, trained: np.ndarray) -> Advice:
    """The arrays hold each planned conversation's number of tokens, and of trained tokens."""
    match settings.format:
        case "shards":
            return _shards(root)
        case "modelopt":
            advice = _modelopt(root, settings, int(lengths.max(initial=0)))
        case "speculators":
            advice = _speculators(root, settings)
        case "specforge" | "specforge-dflash":
            advice = _specforge(root, settings, int((trained < 2).sum()))
        case "eagle":
            advice = _eagle(root)
    if settings.lora:
        advice.notes.append(
            "These states come from a LoRA adapter, and the trainer takes the embeddings and the "
            "head from the model that you name: name the merged model."
        )
    return advice


def _shards(root: Path) -> Advice:
    export = f"hsdump export {shlex.quote(str(root))} --format FORMAT --output-dir DIR"
    return Advice(
        f"Read it in Python with hsdump.open({str(root)!r}),",
        notes=[f"or rewrite it for modelopt, speculators or specforge: {export}"],
    )


def _modelopt(root: Path, settings: DumpSettings, longest: int) -> Advice:
    ids, notes = _block_ids(settings, "ModelOpt")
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
        f"ModelOpt pads every conversation to training_seq_len; the longest has {longest:,} tokens."
    )
    overrides = [
        f"model.model_name_or_path={yaml_text(settings.model)}",
        f"data.offline_data_path={yaml_text(str(root))}",
        "training.answer_only_loss=true",  # without it the mask is ignored
        f"training.training_seq_len={settings.max_seq_len}",
        *layers,
    ]
    lead = f"Train with ModelOpt's recipe {recipe} and these overrides:"
    return Advice(lead, [[override] for override in overrides], notes)


def _speculators(root: Path, settings: DumpSettings) -> Advice:
    flags = [
        ["--verifier-name-or-path", settings.model],
        ["--data-path", str(root)],
        ["--target-layer-ids", *map(str, settings.layers)],
        ["--total-seq-len", str(settings.max_seq_len)],
        ["--on-missing", "raise"],  # its default asks a server for a missing file
    ]
    if settings.dtype == "fp8":  # without it the scales are ignored
        flags.append(["--hidden-states-backend", "fp8"])
    return Advice("Train with `python -m speculators.train` and these flags:", flags)


def _specforge(root: Path, settings: DumpSettings, barely_trained: int) -> Advice:
    ids, notes = _block_ids(settings, "SpecForge")
    if settings.format == "specforge":
        strategy, key = "eagle3", "eagle_config.eagle_aux_hidden_state_layer_ids"
        notes.append(f"Its draft config must have {key} = {ids}.")
    else:
        strategy, key = "dflash", "dflash_config.target_layer_ids"
        notes.append(f"Its draft config must have {key} = {ids}.")
        notes.append("Leave model.draft_num_hidden_layers unset: it replaces those ids.")
        others = "domino or dspark" if settings.final_state else "domino"
        notes.append(f"The strategy can also be {others}.")
        if barely_trained:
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


def _eagle(root: Path) -> Advice:
    return Advice(
        "Train with EAGLE's `eagle.train.main`, your --basepath and this flag:",
        [["--tmpdir", str(root / "data")]],
        ["It loads every file under that folder, so put nothing else there."],
    )


def _block_ids(settings: DumpSettings, trainer: str) -> tuple[str, list[str]]:
    """Ids that count blocks from 0, so that id k is layer k + 1; and a warning if one cannot."""
    ids = json.dumps([layer - 1 for layer in settings.layers], separators=(",", ":"))
    if 0 not in settings.layers:
        return ids, []
    return ids, [f"Warning: {trainer} has no id for layer 0, the embeddings; -1 stands in for it."]


def yaml_text(text: str) -> str:
    """ModelOpt reads each override's value as YAML."""
    return (
        text if re.fullmatch(r"[\w./-]*/[\w./-]*", text) else json.dumps(text, ensure_ascii=False)
    )
