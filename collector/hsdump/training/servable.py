"""OUT/servable/: a run's best checkpoint as vLLM loads it, with a card and a `vllm serve` line."""

import ast
import contextlib
import json
import os
import shlex
from pathlib import Path
from typing import Any

from hsdump.common.commit import commit_if_changed, storage_errors, sync, temp_path
from hsdump.common.errors import UsageError
from hsdump.common.outages import is_taken
from hsdump.common.terminal import printable
from hsdump.common.weights import weights_revision
from hsdump.dataset.teacher.weight_files import WEIGHTS_FILE, WeightFiles
from hsdump.engines.vllm.command import lora_flags
from hsdump.training.description import aligned
from hsdump.training.export.card import GENERATED
from hsdump.training.record import HSDUMP_FOLDER, RunRecord, TargetModel
from hsdump.training.teacher.folder import EMBEDDINGS_KEY, HEAD_KEY, save_tensors
from hsdump.training.trainers.base import RunnableTrainer
from hsdump.training.trainers.launch import Servable

SERVABLE_FOLDER = "servable"
SERVABLE_RECORD = "hsdump.json"
ADAPTER_NAME = "adapter"  # under which vLLM serves the target's LoRA adapter
_LISTED_SOURCES = 20
_OVERRIDES = (
    *("--kv-cache-dtype", "--mamba-ssm-cache-dtype"),
    *("--quantization", "--hf-overrides", "--load-format", "--max-model-len"),
)


class ServableRecord(RunRecord):
    """The run's record, with what the folder was made from and how it is served."""

    file_name = SERVABLE_RECORD
    if_damaged = "write it again with `hsdump train --servable-only`"

    checkpoint: str  # relative to the run's output folder
    checkpoint_revision: str | None
    speculative_config: dict[str, Any]

    @property
    def output(self) -> Path:
        """The run's output folder, when this was written."""
        return Path(self.speculative_config["model"]).parent


def require_own_servable(output: Path) -> None:
    folder = output / SERVABLE_FOLDER
    if is_taken(folder) and not (folder / SERVABLE_RECORD).exists():
        is_empty = folder.is_dir() and not any(folder.iterdir())
        if not is_empty:
            raise UsageError(f"{folder} is in the way, and hsdump did not write it: move it away")


def write_servable(
    trainer: RunnableTrainer, output: Path, record: RunRecord, checkpoint: Path
) -> list[str]:
    """Write the folder, and return the command that serves it."""
    folder, own = output / SERVABLE_FOLDER, output / HSDUMP_FOLDER
    teacher = own / record.teacher
    drafter = trainer.export(checkpoint, record, teacher)
    weights = drafter.weights
    if record.target.adapter:  # vLLM would lend the drafter these without the adapter
        shared = {"embed_tokens.weight": EMBEDDINGS_KEY, HEAD_KEY: HEAD_KEY}
        lacking = [name for name in shared if not any(key.endswith(name) for key in weights)]
        weights = weights | {name: WeightFiles(str(teacher)).read(shared[name]) for name in lacking}
    speculative = _speculative_config(drafter, folder)
    command = serve_command(record.target, speculative)
    whole = ServableRecord(
        **record.model_dump(),
        checkpoint=os.path.relpath(checkpoint.resolve(), output.resolve()),
        checkpoint_revision=weights_revision(str(checkpoint)),
        speculative_config=speculative,
    )
    documents = {SERVABLE_RECORD: whole.model_dump(), "config.json": drafter.config}
    for name, document in documents.items():
        commit_if_changed(own, folder / name, json.dumps(document, indent=2).encode() + b"\n")
    with storage_errors(folder / WEIGHTS_FILE):
        temp = temp_path(own)
        try:
            save_tensors(weights, temp)
            sync(temp)
            temp.replace(folder / WEIGHTS_FILE)
        finally:
            temp.unlink(missing_ok=True)
    card = folder / "README.md"
    if not card.exists() or GENERATED.encode() in card.read_bytes():
        commit_if_changed(own, card, _card_text(record, checkpoint, command).encode())
    return command


def serve_command(target: TargetModel, speculative_config: dict[str, object]) -> list[str]:
    """Serve the target as the dump's engine had it, with this drafter."""
    command = ["vllm", "serve", target.model]
    command += ["--revision", target.commit] if target.commit else []
    command += ["--trust-remote-code"] if target.trust_remote_code else []
    if target.adapter:
        command += lora_flags(ADAPTER_NAME, target.adapter)
    speculative = json.dumps(speculative_config, ensure_ascii=False)
    return [*command, *override_flags(target), "--speculative-config", speculative]


def override_flags(target: TargetModel) -> list[str]:
    """Return vLLM's flags with which a server computes the dump's states."""
    flags = []
    for name, value in target.vllm_flags.items():
        if name not in _OVERRIDES:  # a drafter's record may come from anyone
            continue
        if value.startswith("{"):  # recorded as Python prints it
            with contextlib.suppress(ValueError, SyntaxError):
                value = json.dumps(ast.literal_eval(value))
        flags += [name, value]
    return flags


def _speculative_config(drafter: Servable, folder: Path) -> dict[str, object]:
    return {
        "method": drafter.method,
        "model": str(folder),
        "num_speculative_tokens": drafter.num_speculative_tokens,
        **drafter.settings,
    }


def _card_text(record: RunRecord, checkpoint: Path, command: list[str]) -> str:
    target, counts = record.target, record.sources.values()
    front = ["---", f"tags: [speculative-decoding, {record.algorithm}, hsdump]"]
    if not os.path.isabs(target.model):  # the hub refuses a card whose base model is a path
        front.append(f"base_model: {json.dumps(target.model)}")
    layers = ", ".join(map(str, record.layers))
    largest = sorted(record.sources.items(), key=lambda source: -source[1].train)
    sources = [f"{Path(name).name} ({own.train:,})" for name, own in largest[:_LISTED_SOURCES]]
    if largest[_LISTED_SOURCES:]:
        sources.append(f"and {len(largest) - _LISTED_SOURCES:,} more")
    facts = {
        "Target": target.model,
        "Revision": target.revision,
        "LoRA adapter": target.adapter and f"{target.adapter} ({target.adapter_revision})",
        "Trainer": f"{record.trainer}, {record.algorithm}",
        "Checkpoint": checkpoint.name,
        "Layers": layers and f"{layers} (layer k is the state after k blocks)",
        "Draft vocabulary": f"{record.draft_vocab_size:,} tokens",
        "Dump": record.dump,
        "Conversations": f"{sum(each.train for each in counts):,} trained on, and "
        f"{sum(each.validation for each in counts):,} held out for validation",
        "Trained on": ", ".join(sources),
    }
    table = aligned({name: value for name, value in facts.items() if value})
    # Indented, so that Markdown shows names and paths as they are.
    blocks = [
        "\n".join(f"    {line}" for line in text.split("\n"))
        for text in (printable(shlex.join(command)), table)
    ]
    about = "A drafter for speculative decoding. Serve it with its target:"
    return "\n\n".join(["\n".join([*front, "---"]), GENERATED, "# Drafter", about, *blocks]) + "\n"
