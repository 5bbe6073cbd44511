"""What DRAFTER names, and how vLLM is told to serve it. No weights are loaded."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hsdump.common.errors import UsageError
from hsdump.common.outages import is_folder, is_present
from hsdump.dataset.teacher.weight_files import UnreadableWeightsError, WeightFiles, find_file
from hsdump.training.record import HSDUMP_FOLDER, RunRecord
from hsdump.training.servable import SERVABLE_FOLDER, SERVABLE_RECORD, ServableRecord
from hsdump.training.trainers.launch import EAGLE_DRAFTS
from hsdump.training.trainers.user_config import read_json

NGRAM = "ngram"  # vLLM's drafter without weights, which copies from the context
_MTP_SETTINGS = "num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules"
_SPECULATORS_METHODS: dict[str, dict[str, Any]] = {
    "eagle3": {"method": "eagle3"},
    "peagle": {"method": "eagle3", "parallel_drafting": True},
    "dflash": {"method": "dflash"},
    "dflash2": {"method": "dflash"},
    "dspine": {"method": "dflash"},
    "dspark": {"method": "dspark"},
}
_WHAT_TO_GIVE = "Name a trainer's output folder, or a drafter's folder or name on the hub"


@dataclass(frozen=True)
class Drafter:
    path: str  # an absolute path, or a name on the hub
    config: dict[str, Any]
    settings: dict[str, Any]  # of --speculative-config; without a method, it is a whole model
    record: RunRecord | None = None  # a ServableRecord, for a servable folder
    has_mtp_head: bool = False

    @property
    def is_whole_model(self) -> bool:
        """Whether it is a language model, which drafts for another or has an MTP head."""
        return "method" not in self.settings

    @property
    def decoder(self) -> dict[str, Any]:
        """The part of the config that has the sizes."""
        config = self.config
        return dict(config.get("transformer_layer_config") or config.get("text_config") or config)

    def speculative_config(self, *, is_target: bool) -> dict[str, Any]:
        if not is_target:  # vLLM finds the method of a whole model by itself
            return {"model": self.path} | self.settings
        if not self.has_mtp_head:
            raise UsageError(
                f"{self.path} is no drafter, but a model without an MTP head. {_WHAT_TO_GIVE}. To "
                "let it draft for a larger model, name that with --model"
            )
        return {"method": "mtp"} | self.settings


def find_drafter(name: str) -> Drafter:
    """Raises UsageError if the name is of no drafter."""
    if name == NGRAM and not is_present(name):
        return Drafter(name, {}, {"method": NGRAM, "num_speculative_tokens": EAGLE_DRAFTS})
    name = os.path.expanduser(name)
    path = str(_served_folder(Path(os.path.abspath(name)))) if is_present(name) else name
    try:
        config = read_json(path)
        if not config.keys() & {"architectures", "speculators_model_type", "model_type"}:
            raise UnreadableWeightsError("it has no config.json of a model")
        weights, record = WeightFiles(path).names, _record_of(path)
    except (UnreadableWeightsError, TypeError) as error:
        raise UsageError(f"{name} is no drafter: {error}. {_WHAT_TO_GIVE}") from None
    settings = {"num_speculative_tokens": EAGLE_DRAFTS} | _settings(path, config, weights)
    if isinstance(record, ServableRecord):
        count = record.speculative_config["num_speculative_tokens"]
        settings |= {"num_speculative_tokens": count}
        settings |= {"method": "mtp"} if record.algorithm == "mtp" else {}
    return Drafter(path, config, settings, record, _has_mtp_head(config, weights))


def _served_folder(path: Path) -> Path:
    """Return the servable folder of a trainer's output folder, and any other as it is."""
    if not path.is_dir():
        raise UsageError(f"{path} is no drafter, but a file. {_WHAT_TO_GIVE}")
    if (path / SERVABLE_FOLDER / SERVABLE_RECORD).exists():
        return path / SERVABLE_FOLDER
    run = RunRecord.load(path / HSDUMP_FOLDER)
    if run and run.unservable:
        raise UsageError(f"vLLM cannot serve the drafter in {path}: {run.unservable}")
    if run:
        raise UsageError(
            f"{path} has no {SERVABLE_FOLDER}/ yet. Run its `hsdump train` again to finish it, or "
            "with --servable-only to take the checkpoints so far"
        )
    return path


def _record_of(path: str) -> RunRecord | None:
    if own := find_file(path, SERVABLE_RECORD):
        return ServableRecord.load(own.parent)
    folder = RunRecord.folder_for(Path(path)) if is_folder(path) else None
    return RunRecord.load(folder) if folder else None


def _settings(path: str, config: dict[str, Any], weights: Iterable[str]) -> dict[str, Any]:
    """Tell the method from the files. vLLM would go by the folder's name."""
    if algorithm := config.get("speculators_model_type"):
        if algorithm not in _SPECULATORS_METHODS:
            raise UsageError(f"{path} is speculators' {algorithm}, which vLLM does not load")
        proposal, *_ = config.get("speculators_config", {}).get("proposal_methods") or [{}]
        count = proposal.get("speculative_tokens", EAGLE_DRAFTS)
        return _SPECULATORS_METHODS[algorithm] | {"num_speculative_tokens": count}
    kind = f"{config.get('architectures')} {config.get('model_type')}".lower()
    block = config.get("block_size", EAGLE_DRAFTS + 1)
    if "dspark" in kind:
        return {"method": "dspark", "num_speculative_tokens": block}
    if "dflash" in kind:
        return {"method": "dflash", "num_speculative_tokens": block - 1}
    if "eagle3" in kind or any(name.endswith("hidden_norm.weight") for name in weights):
        return {"method": "eagle3"}
    if "eagle" in kind or {"fc.weight", "model.fc.weight"} & set(weights):
        return {"method": "eagle"}
    return next(({"method": name} for name in ("medusa", "mlp_speculator") if name in kind), {})


def _has_mtp_head(config: dict[str, Any], weights: Iterable[str]) -> bool:
    text = config | (config.get("text_config") or {})
    return any(map(text.get, _MTP_SETTINGS)) or any("mtp" in name for name in weights)
