"""The adapter for NVIDIA's ModelOpt, whose layer ids count blocks from 0."""

import functools
import importlib
import json
import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hsdump.common.errors import UsageError
from hsdump.common.layers import DFLASH_LAYERS, spread_layers
from hsdump.common.lazy import mock, torch
from hsdump.store.dump.settings import DumpSettings
from hsdump.store.states.layout import POST
from hsdump.training.trainers.base import (
    HSDUMP_FOLDER,
    Advice,
    DraftVocabulary,
    Launch,
    RunnableTrainer,
    Sizes,
    block_ids,
    integers,
    layers_from_block_ids,
    torch_bytes,
)
from hsdump.training.trainers.user_config import (
    data_setting_error,
    flatten,
    parse_overrides,
    read_config,
    take_flags,
)

if TYPE_CHECKING:
    from hsdump.training.data import TrainingData

_EAGLE, _DFLASH = "eagle.eagle_architecture_config", "dflash.dflash_architecture_config"
_EAGLE_LAYERS = f"{_EAGLE}.eagle_aux_hidden_state_layer_ids"
_USES_LAYERS = f"{_EAGLE}.use_aux_hidden_state"
_DFLASH_LAYERS, _DFLASH_DEPTH = f"{_DFLASH}.target_layer_ids", f"{_DFLASH}.num_hidden_layers"
_MODEL, _DATA = "model.model_name_or_path", "data.offline_data_path"
_VOCABULARY, _VOCABULARY_SIZE = "data.draft_vocab_cache", f"{_EAGLE}.draft_vocab_size"
_DEFAULT_RECIPE = "general/speculative_decoding/eagle3"  # ships inside ModelOpt's package
_FEED_WORKERS = 8
_NO_LABEL = -100


class ModelOptTrainer(RunnableTrainer):
    name = "modelopt"
    distribution, extras, version = "nvidia-modelopt", "[hf]", "0.49.0"
    formats = ("modelopt",)

    def advise(self, root: Path, settings: DumpSettings, sizes: Sizes) -> Advice:
        longest = int(sizes.num_tokens.max(initial=0))
        _, notes = block_ids(settings.layers, "ModelOpt")
        eagle, dflash = _eagle_overrides(settings.layers), _dflash_overrides(settings.layers)
        recipe, layers = "eagle3.yaml", eagle
        if len(settings.layers) == DFLASH_LAYERS:
            recipe, layers = "dflash.yaml", dflash
            notes.append(f"With eagle3.yaml, replace the last two by: {shlex.join(eagle)}")
        elif settings.layers:
            notes.append(f"With dflash.yaml, replace the last one by: {shlex.join(dflash)}")
        notes.append(
            "ModelOpt pads every conversation to training_seq_len; "
            f"the longest has {longest:,} tokens."
        )
        overrides = [*_overrides(root, settings, settings.model), *layers]
        lead = f"Train with ModelOpt's recipe {recipe} and these overrides:"
        return Advice(lead, [[override] for override in overrides], notes)

    def vocabulary_paths(self, folder: Path, size: int) -> list[Path]:
        return [folder / f"d2t-{size}.pth"]  # ModelOpt would take a .pt file for a sample

    def vocabulary_advice(self, folder: Path, size: int) -> Advice:
        (path,) = self.vocabulary_paths(folder, size)
        flags = [[f"{_VOCABULARY}={_yaml_text(str(path))}"], [f"{_VOCABULARY_SIZE}={size}"]]
        return Advice("Add these to ModelOpt's overrides:", flags)

    def vocabulary_bytes(self, vocabulary: DraftVocabulary) -> list[bytes]:
        return [torch_bytes(torch.from_numpy(vocabulary.d2t))]

    def prepare(self, data: "TrainingData", words: list[str]) -> Launch:
        flags, others = take_flags(words, "--config")
        recipe, overrides = flags.get("config", _DEFAULT_RECIPE), parse_overrides(others)
        if _DATA in overrides:
            raise data_setting_error(_DATA)
        in_file = read_config(recipe) if os.path.isfile(recipe) else {}
        given = flatten(in_file) | overrides
        if "eagle" in in_file or ("dflash" not in in_file and "eagle" in Path(recipe).name):
            layers, setting = _eagle_layers(data, given), _EAGLE_LAYERS
            own = _eagle_overrides(layers)
        else:
            layers, setting = _dflash_layers(data, given), _DFLASH_LAYERS
            own = _dflash_overrides(layers)
        data.require_states(layers, POST, f"{setting}, whose ids are one less")
        model = str(given.get(_MODEL, data.settings.model))
        data.warn_if_other_model(model)
        own = [*_overrides(data.root, data.settings, model), *own]
        if _VOCABULARY_SIZE in given and _VOCABULARY not in given:
            folder = Path(
                given.get("training.output_dir", "trainer_output"), HSDUMP_FOLDER
            ).absolute()
            (size,) = integers(given[_VOCABULARY_SIZE], _VOCABULARY_SIZE)
            own += data.request_vocabulary(self, size, folder)
        if data.feed and "training.dataloader_num_workers" not in given:  # to prefetch samples
            own += [f"training.dataloader_num_workers={_FEED_WORKERS}"]
            own += ["training.dataloader_in_order=true"]
        return Launch(["--config", recipe, *own, *others], layers)

    def run(self, data: "TrainingData", launch: Launch, script: Path) -> None:
        from modelopt.torch.speculative.eagle.utils import EagleOfflineDataCollator

        script, models = _find_script(script), []
        with (
            mock.patch("sys.path", [str(script.parent), *sys.path]),
            mock.patch("sys.argv", [str(script), *launch.args]),
        ):
            main: Any = importlib.import_module(script.stem)
            # Before Python 3.12 this class cannot be pickled, so no checkpoint could be saved.
            main.HfTrainingArguments.__module__ = main.__name__
            load = main.load_vlm_or_llm

            def load_and_note(*args: Any, **kwargs: Any) -> Any:
                models.append(load(*args, **kwargs))  # ModelOpt adds the drafter to this object
                return models[-1]

            def data_module(
                _: Any, data_args: Any, *, train_len: int, answer_only_loss: bool, **__: Any
            ) -> dict[str, Any]:
                convert = functools.partial(_sample, answer_only_loss, models[-1].dtype)
                samples = data.samples(_layers_read_by(models[-1]), POST, convert)
                if data_args.sample_size > 0:
                    samples = samples.part(0, data_args.sample_size)
                collator = EagleOfflineDataCollator(train_len=train_len)
                return {"train_dataset": samples, "data_collator": collator}

            with mock.patch.multiple(
                main, load_vlm_or_llm=load_and_note, make_speculative_data_module=data_module
            ):
                main.train()


def _overrides(root: Path, settings: DumpSettings, model: str) -> list[str]:
    return [
        f"{_MODEL}={_yaml_text(model)}",
        f"{_DATA}={_yaml_text(str(root))}",
        "training.answer_only_loss=true",  # without it the mask is ignored
        f"training.training_seq_len={settings.max_seq_len}",
    ]


def _eagle_overrides(layers: Sequence[int]) -> list[str]:
    ids, _ = block_ids(layers, "ModelOpt")
    return [f"{_EAGLE_LAYERS}={ids}" if layers else f"{_USES_LAYERS}=false"]


def _dflash_overrides(layers: Sequence[int]) -> list[str]:
    ids, _ = block_ids(layers, "ModelOpt")
    return [f"{_DFLASH_LAYERS}={ids}", f"{_DFLASH_DEPTH}={len(layers)}"]


def _eagle_layers(data: "TrainingData", given: dict[str, Any]) -> tuple[int, ...]:
    if not given.get(_USES_LAYERS, bool(data.settings.layers) or _EAGLE_LAYERS in given):
        return ()
    if _EAGLE_LAYERS in given:
        return layers_from_block_ids(given[_EAGLE_LAYERS], _EAGLE_LAYERS)
    return data.default_layers("eagle3")


def _dflash_layers(data: "TrainingData", given: dict[str, Any]) -> tuple[int, ...]:
    """Choose DFlash's layers: by default, as many as the drafter has blocks."""
    if _DFLASH_LAYERS in given:
        return layers_from_block_ids(given[_DFLASH_LAYERS], _DFLASH_LAYERS)
    (depth,) = integers(given.get(_DFLASH_DEPTH, DFLASH_LAYERS), _DFLASH_DEPTH)
    held = data.settings.layers
    if len(held) == depth:
        return held
    return tuple(spread_layers(depth, data.settings.num_layers))


def _layers_read_by(model: Any) -> tuple[int, ...]:
    if hasattr(model, "target_layer_ids"):
        return layers_from_block_ids(model.target_layer_ids, _DFLASH_LAYERS)
    config = getattr(model, "eagle_config", None)
    if not config:
        raise UsageError("hsdump feeds ModelOpt's EAGLE and DFlash recipes, and this is neither")
    ids = config.eagle_aux_hidden_state_layer_ids if config.use_aux_hidden_state else []
    return layers_from_block_ids(ids, _EAGLE_LAYERS)


def _sample(uses_mask: bool, dtype: Any, item: dict[str, Any]) -> dict[str, Any]:
    ids = item["input_ids"]
    return {
        "input_ids": ids,
        "labels": torch.cat([ids[1:], ids.new_tensor([_NO_LABEL])]),
        "attention_mask": torch.ones_like(ids),
        "loss_mask": item["loss_mask"] if uses_mask else torch.ones_like(ids),
        "aux_hidden_states": item["aux_hidden_states"].flatten(1).to(dtype),
        "base_model_hidden_states": item["hidden_states"].to(dtype),
        "base_hidden_prenorm": False,
    }


def _find_script(named: Path) -> Path:
    for path in named, named / "main.py", named / "examples/speculative_decoding/main.py":
        if path.is_file() and b"make_speculative_data_module" in path.read_bytes():
            return path.absolute()
    raise UsageError(
        f"found no training script of ModelOpt's at {named.absolute()}. Its package has none: "
        "`git clone https://github.com/NVIDIA/Model-Optimizer`, and give that folder as --script"
    )


def _yaml_text(text: str) -> str:
    """Quote a value unless it is a plain path, since ModelOpt parses overrides as YAML."""
    is_plain_path = re.fullmatch(r"[\w./-]*/[\w./-]*", text)
    return text if is_plain_path else json.dumps(text, ensure_ascii=False)
