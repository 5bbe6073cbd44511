"""The adapter for vLLM's speculators, which numbers layers as hsdump does."""

import contextlib
import functools
import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hsdump.common.errors import UsageError
from hsdump.common.lazy import mock, torch
from hsdump.common.options import flag
from hsdump.store.dump.settings import DumpSettings
from hsdump.store.states.layout import PRE
from hsdump.training.trainers import on_cpu
from hsdump.training.trainers.base import (
    HSDUMP_FOLDER,
    Advice,
    DraftVocabulary,
    Launch,
    RunnableTrainer,
    Sizes,
    integers,
    torch_bytes,
)
from hsdump.training.trainers.user_config import (
    data_setting_error,
    flatten,
    read_config,
    take_flags,
)

if TYPE_CHECKING:
    from hsdump.training.data import TrainingData

_EAGLE_FAMILY = "eagle3", "peagle"
_LAYERS = "--target-layer-ids"
_SETTINGS_READ = (  # the trainer's settings that `prepare` looks at
    *("config", "data_path", "verifier_name_or_path", "total_seq_len", "speculator_type"),
    *("from_pretrained", "draft_vocab_size", "d2t_path", "token_freq_path", "save_path"),
    *on_cpu.SPECULATORS_SETTINGS,
)


class SpeculatorsTrainer(RunnableTrainer):
    name = distribution = "speculators"
    version = "0.9.0"
    formats = ("speculators",)
    keeps_vocabulary_in_dump = True

    def advise(self, root: Path, settings: DumpSettings, sizes: Sizes) -> Advice:
        layers = [_LAYERS, *map(str, settings.layers)]
        flags = [
            ["--verifier-name-or-path", settings.model],
            ["--data-path", str(root)],
            layers if settings.layers else ["--speculator-type", "mtp"],
            ["--total-seq-len", str(settings.max_seq_len)],
            ["--on-missing", "raise"],  # by default it asks a server for missing files
        ]
        if not settings.spec.codec.is_plain:  # without it the scales are ignored
            flags.append(["--hidden-states-backend", settings.dtype])
        return Advice("Train with `python -m speculators.train` and these flags:", flags)

    def vocabulary_paths(self, folder: Path, size: int) -> list[Path]:
        return [folder / f"d2t-{size}.npy", folder / f"t2d-{size}.npy"]

    def vocabulary_advice(self, folder: Path, size: int) -> Advice:
        d2t, t2d = map(str, self.vocabulary_paths(folder, size))
        flags = [["--draft-vocab-size", str(size)], ["--d2t-path", d2t], ["--t2d-path", t2d]]
        return Advice("Add these to speculators' flags:", flags)

    def vocabulary_bytes(self, vocabulary: DraftVocabulary) -> list[bytes]:
        return [_numpy_bytes(vocabulary.d2t), _numpy_bytes(vocabulary.t2d)]

    def vocabulary_files(
        self, vocabulary: DraftVocabulary, folder: Path, *, in_own_dump: bool
    ) -> tuple[dict[Path, bytes], Advice]:
        files, advice = super().vocabulary_files(vocabulary, folder, in_own_dump=in_own_dump)
        # The frequencies let speculators build other sizes. In another format's folder,
        # ModelOpt would take the .pt file for a sample.
        if in_own_dump:
            seen = np.flatnonzero(vocabulary.counts)
            frequencies = dict(zip(seen.tolist(), vocabulary.counts[seen].tolist(), strict=True))
            files[folder / "token_freq.pt"] = torch_bytes(frequencies)
        return files, advice

    def prepare(self, data: "TrainingData", words: list[str]) -> Launch:
        flags, _ = take_flags(words, *map(flag, _SETTINGS_READ), lists=[_LAYERS])
        if "data_path" in flags:
            raise data_setting_error("--data-path")
        in_file = flatten(read_config(flags.get("config")))
        given = {name.rpartition(".")[2]: value for name, value in in_file.items()} | flags
        algorithm, settings = given.get("speculator_type", "eagle3"), data.settings
        defaults = {"verifier_name_or_path": settings.model, "total_seq_len": settings.max_seq_len}
        if not on_cpu.has_accelerator():
            defaults |= on_cpu.SPECULATORS_SETTINGS
        layers: tuple[int, ...] | None = None
        if algorithm == "mtp":
            layers = ()
            defaults.pop("draft_attn_impl", None)
        elif "target_layer_ids" in given:
            layers = integers(given["target_layer_ids"], _LAYERS)
        elif "from_pretrained" not in given:
            # speculators itself defaults to EAGLE-3's layers, even for the DFlash family.
            names = ["eagle3"] if algorithm in _EAGLE_FAMILY else ["dflash", "eagle3"]
            layers = data.default_layers(*names)
        data.require_states(layers or (), PRE, _LAYERS)
        data.warn_if_other_model(str((defaults | given)["verifier_name_or_path"]))
        own = []
        if layers and "target_layer_ids" not in given:
            own += [_LAYERS, *map(str, layers)]
        own += ["--data-path", str(data.root)]
        for name, value in defaults.items():
            if name not in given:
                own += [flag(name), str(value)]
        if "draft_vocab_size" in given and not given.keys() & {"d2t_path", "token_freq_path"}:
            folder = Path(given.get("save_path", "output/checkpoints"), HSDUMP_FOLDER).absolute()
            (size,) = integers(given["draft_vocab_size"], "--draft-vocab-size")
            own += data.request_vocabulary(self, size, folder)
        return Launch([*own, *words], layers)

    def run(self, data: "TrainingData", launch: Launch, script: Path) -> None:
        from speculators.train import cli
        from speculators.train.config import TrainConfig

        config, build = TrainConfig.resolve(launch.args), cli.build_draft_model
        layers: list[int] = []
        opened = functools.cache(lambda: data.samples(layers, PRE, _sample))

        def build_and_note_layers(*args: Any) -> Any:
            drafter = build(*args)
            if config.speculator_type != "mtp":
                layers.extend(drafter.target_layer_ids)
            return drafter

        def dataset(*, split: str, train_ratio: float, hidden_states_dtype: Any, **_: Any) -> Any:
            samples: Any = opened()  # gets the attributes that speculators' sampler reads
            cut = int(len(samples) * train_ratio)
            part = samples.part(0, cut) if split == "train" else samples.part(cut, len(samples))
            if not len(part):
                raise UsageError(f"{data.root} has too few conversations for a {split} split")
            part.approx_lengths, part.hidden_states_dtype = part.lengths(), hidden_states_dtype
            return part

        with (
            contextlib.nullcontext() if on_cpu.has_accelerator() else on_cpu.speculators_on_cpu(),
            mock.patch.object(cli, "build_draft_model", build_and_note_layers),
            mock.patch("speculators.train.dataloader.ArrowDataset", dataset),
        ):
            cli.main(config)


def _sample(item: dict[str, Any]) -> dict[str, Any]:
    length = len(item["input_ids"])
    return {
        "hidden_states": item["aux_hidden_states"].flatten(1),
        "input_ids": item["input_ids"],
        "verifier_last_hidden_states": item["pre_norm_states"],
        "loss_mask": item["loss_mask"],
        "lengths": torch.tensor([length]),
        "position_ids": torch.arange(length),
    }


def _numpy_bytes(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()
