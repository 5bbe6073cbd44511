"""The adapter for NVIDIA's ModelOpt, whose layer ids count blocks from 0."""

import importlib.util
import json
import math
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hsdump.common.commit import list_folder
from hsdump.common.errors import UsageError
from hsdump.common.globs import matching_in
from hsdump.common.layers import DFLASH_LAYERS, presets, spread_layers
from hsdump.common.lazy import torch
from hsdump.common.outages import is_file
from hsdump.dataset.teacher.weight_files import WEIGHTS_FILE
from hsdump.store.dump.settings import DumpSettings
from hsdump.training.record import HSDUMP_FOLDER, RunRecord
from hsdump.training.trainers import on_cpu
from hsdump.training.trainers.base import (
    Advice,
    DraftVocabulary,
    RunnableTrainer,
    Sizes,
    block_ids,
    integer,
    layers_from_block_ids,
    torch_bytes,
)
from hsdump.training.trainers.launch import (
    BATCH_LENGTH,
    Launch,
    SavedDrafter,
    Servable,
    load_tensors,
    saved_token_ids,
    token_ids_of,
    unservable_markov_head,
)
from hsdump.training.trainers.user_config import (
    data_setting_error,
    flatten,
    is_on,
    number,
    parse_overrides,
    read_config,
    read_json,
    take_flags,
)

if TYPE_CHECKING:
    from hsdump.training.data import TrainingData
    from hsdump.training.run import TrainingRun

_EAGLE, _DFLASH = "eagle.eagle_architecture_config", "dflash.dflash_architecture_config"
_EAGLE_LAYERS = f"{_EAGLE}.eagle_aux_hidden_state_layer_ids"
_USES_LAYERS = f"{_EAGLE}.use_aux_hidden_state"
_DFLASH_LAYERS, _DFLASH_DEPTH = f"{_DFLASH}.target_layer_ids", f"{_DFLASH}.num_hidden_layers"
_MODEL, _DATA = "model.model_name_or_path", "data.offline_data_path"
_VOCABULARY, _VOCABULARY_SIZE = "data.draft_vocab_cache", f"{_EAGLE}.draft_vocab_size"
_LENGTH, _BLOCK_SIZE = "training.training_seq_len", "dflash.dflash_block_size"
_YARN_LENGTH = "eagle.eagle_export_rope_scaling.original_max_position_embeddings"
_EVAL_BATCH = "training.per_device_eval_batch_size"
_WARM_START = "dflash.dflash_init_checkpoint"
_DEFAULT_RECIPE = "general/speculative_decoding/eagle3"  # ships inside ModelOpt's package
_COMMON_BLOCK_SIZE = 16  # a multiple of the block size of each recipe that ships
_FEED_WORKERS = 8
_STATE_FILE, _STEP_FOLDER = "trainer_state.json", re.compile(r"checkpoint-(\d+)")


class ModelOptTrainer(RunnableTrainer):
    name = "modelopt"
    distribution, version = "nvidia-modelopt", "0.49.0"
    formats = ("modelopt",)

    def advise(self, root: Path, settings: DumpSettings, sizes: Sizes) -> Advice:
        length = _round_up(int(sizes.num_tokens.max(initial=1)), _COMMON_BLOCK_SIZE)
        _, notes = block_ids(settings.layers, "ModelOpt")
        eagle = [f"{_YARN_LENGTH}={length}", *_eagle_overrides(settings.layers)]
        recipe, own, dflash = "eagle3.yaml", eagle, _dflash_overrides(settings.layers)
        if len(settings.layers) == DFLASH_LAYERS:
            recipe, own = "dflash.yaml", dflash
            notes.append(f"With eagle3.yaml, replace the last two by: {shlex.join(eagle)}")
        elif settings.layers:
            notes.append(f"With dflash.yaml, replace the last two by: {shlex.join(dflash)}")
        overrides = [*_overrides(root, settings.model, length), *own]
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
        in_file = _read_recipe(recipe)
        given = flatten(in_file) | overrides
        is_eagle = "eagle" in in_file or ("dflash" not in in_file and "eagle" in Path(recipe).name)
        algorithm = "eagle3" if is_eagle else given.get(f"{_DFLASH}.projector_type", "dflash")
        output = Path(given.get("training.output_dir", "trainer_output")).absolute()
        start = _find_start(data, given, algorithm, output)
        layers = _choose_layers(data, given, is_eagle, start)
        length = _choose_length(data, given, overrides, is_eagle)
        own = _overrides(data.root, str(given.get(_MODEL, data.settings.model)), length)
        own += _eagle_overrides(layers) if is_eagle else _dflash_overrides(layers)
        if is_eagle and (_YARN_LENGTH in given or not in_file):  # a recipe may do without YaRN
            own += [f"{_YARN_LENGTH}={length}"]
        own += self._vocabulary_flags(data, given, start, output / HSDUMP_FOLDER)
        if _EVAL_BATCH not in given:  # Transformers' default of 8 would not fit where training does
            own += [f"{_EVAL_BATCH}={given.get('training.per_device_train_batch_size', 1)}"]
        if data.has_feed and "training.dataloader_num_workers" not in given:  # to prefetch samples
            own += [f"training.dataloader_num_workers={_FEED_WORKERS}"]
            own += ["training.dataloader_in_order=true"]
        if not on_cpu.has_accelerator():
            settings = on_cpu.MODELOPT_SETTINGS | (on_cpu.MODELOPT_EAGLE if is_eagle else {})
            own += [f"{name}={value}" for name, value in settings.items()]
        go_on = "train a new drafter" if is_eagle else f"fine-tune its servable/ with {_WARM_START}"
        return Launch(
            args=["--config", recipe, *own, *others],
            algorithm=algorithm,
            layers=layers,
            output=output,
            model=given.get(_MODEL),
            trust_remote_code=is_on(given.get("model.trust_remote_code")),
            max_length=length,
            length_setting=_LENGTH,
            start=start,
            how_to_go_on=f"{go_on} and another training.output_dir",
            takes_steps="--dry_run" not in others,
            unservable=_unservable(algorithm, layers, given),
        )

    def _vocabulary_flags(
        self, data: "TrainingData", given: dict[str, Any], start: SavedDrafter | None, folder: Path
    ) -> list[str]:
        size = given.get(_VOCABULARY_SIZE)
        size = None if size is None else integer(size, _VOCABULARY_SIZE)
        if start:  # the checkpoint brings its own
            d2t = load_tensors(given[_VOCABULARY]) if _VOCABULARY in given else None
            start.keep_vocabulary(data.settings.vocab_size, size, d2t)
        if start or size is None or _VOCABULARY in given:
            return []
        return data.request_vocabulary(self, size, folder)

    def run(self, run: "TrainingRun") -> None:
        from hsdump.training.trainers.modelopt_run import run_modelopt

        run_modelopt(run, f"{_MODEL}={_yaml_text(str(run.teacher.path))}")

    def best_checkpoint(self, output: Path) -> Path | None:
        saved = _checkpoints(output)
        if not saved:
            return None
        history = read_json(str(saved[max(saved)]), _STATE_FILE).get("log_history", [])
        losses = {
            entry["step"]: entry["eval_loss"]
            for entry in history
            if entry["step"] in saved and math.isfinite(entry.get("eval_loss", math.nan))
        }
        best = saved[min(losses, key=losses.__getitem__, default=max(saved))]
        is_sharded = not matching_in(best, f"{WEIGHTS_FILE}*")  # by FSDP; the final model is whole
        return output if is_sharded and matching_in(output, f"{WEIGHTS_FILE}*") else best

    def export(self, checkpoint: Path, record: RunRecord, teacher: Path) -> Servable:
        from hsdump.training.trainers.modelopt_run import export_drafter

        return export_drafter(checkpoint, record)


def _overrides(root: Path, model: str, length: int) -> list[str]:
    return [
        f"{_MODEL}={_yaml_text(model)}",
        f"{_DATA}={_yaml_text(str(root))}",
        "training.answer_only_loss=true",  # without it the mask is ignored
        f"{_LENGTH}={length}",  # to which ModelOpt pads every conversation
    ]


def _eagle_overrides(layers: Sequence[int]) -> list[str]:
    ids, _ = block_ids(layers, "ModelOpt")
    return [f"{_EAGLE_LAYERS}={ids}" if layers else f"{_USES_LAYERS}=false"]


def _dflash_overrides(layers: Sequence[int]) -> list[str]:
    ids, _ = block_ids(layers, "ModelOpt")
    return [f"{_DFLASH_LAYERS}={ids}", f"{_DFLASH_DEPTH}={len(layers)}"]


def _read_recipe(name: str) -> dict[str, Any]:
    """Read a recipe's file, or one of ModelOpt's own if that is installed. Else it is empty."""
    package = importlib.util.find_spec("modelopt_recipes")
    folders = ["", *(package.submodule_search_locations or [] if package else [])]
    paths = (os.path.join(folder, name + suffix) for folder in folders for suffix in ("", ".yaml"))
    return read_config(next(filter(is_file, paths), None))


def _choose_length(
    data: "TrainingData", given: dict[str, Any], overrides: dict[str, Any], is_eagle: bool
) -> int:
    """Take the user's override, or else the longest conversation up to a usual batch.

    A recipe's length is ignored.
    """
    if _LENGTH in overrides:
        return integer(overrides[_LENGTH], _LENGTH)
    block = 1 if is_eagle else integer(given.get(_BLOCK_SIZE, _COMMON_BLOCK_SIZE), _BLOCK_SIZE)
    ranks = integer(given.get("training.cp_size", 1), "training.cp_size")
    longest = min(data.longest(), BATCH_LENGTH)
    return _round_up(longest, math.lcm(block, 2 * ranks if ranks > 1 else 1))


def _round_up(length: int, step: int) -> int:
    return length + -length % max(step, 1)


def _choose_layers(
    data: "TrainingData", given: dict[str, Any], is_eagle: bool, start: SavedDrafter | None
) -> tuple[int, ...]:
    setting = _EAGLE_LAYERS if is_eagle else _DFLASH_LAYERS
    named = layers_from_block_ids(given[setting], setting) if setting in given else None
    remedy = f"Name those with {setting}, whose ids are one less"
    if is_eagle and not given.get(_USES_LAYERS, True):
        named = ()
    if start:
        start.keep("the layers", start.layers, named)
        layers, remedy = start.layers, f"Those are the layers of {start.path}: train a new drafter"
    elif named is not None:
        layers = named
    elif is_eagle:
        has_layers = data.settings.layers or given.get(_USES_LAYERS)
        layers = data.default_layers("eagle3") if has_layers else ()
    else:  # as many as the drafter has blocks
        depth, held = integer(given.get(_DFLASH_DEPTH, DFLASH_LAYERS), _DFLASH_DEPTH), data.settings
        layers = held.layers
        if len(layers) != depth:
            layers = tuple(spread_layers(depth, held.num_layers))
    data.require_states(layers, True, remedy)
    return layers


def _find_start(
    data: "TrainingData", given: dict[str, Any], algorithm: str, output: Path
) -> SavedDrafter | None:
    saved = _checkpoints(output)
    if resumed := given.get("training.resume_from_checkpoint") or saved.get(max(saved, default=0)):
        start = _resumed(data, os.path.abspath(str(resumed)), given)
        start.keep("the algorithm", start.algorithm, algorithm)
        return start
    if _WARM_START not in given:
        return None
    path = os.path.abspath(str(given[_WARM_START]))
    path = os.path.dirname(path) if is_file(path) else path
    ids = read_json(path).get("dflash_config", {}).get("target_layer_ids")
    if not (ids := ids or given.get(_DFLASH_LAYERS)):
        raise UsageError(f"{path} does not say which layers it reads: give {_DFLASH_LAYERS}")
    return SavedDrafter(path, algorithm, layers_from_block_ids(ids, path), None)


def _resumed(data: "TrainingData", path: str, given: dict[str, Any]) -> SavedDrafter:
    """ModelOpt builds a resumed drafter from the checkpoint's own settings."""
    progress = read_json(path, _STATE_FILE)
    limit = integer(given.get("training.max_steps", -1), "training.max_steps")
    epochs = number(given.get("training.num_train_epochs", 1), "training.num_train_epochs")
    is_finished = progress.get("epoch", 0) >= epochs
    if limit > 0:
        is_finished = progress.get("global_step", 0) >= limit
    state = Path(path, "modelopt_state.pth")
    if not state.exists():  # FSDP saves none, and ModelOpt then builds the drafter from the recipe
        folder = RunRecord.folder_for(Path(path))
        if not (record := folder and RunRecord.load(folder)):
            raise UsageError(f"{path} does not say which layers it reads: use another output_dir")
        own = Path(folder, f"d2t-{record.draft_vocab_size}.pth")
        token_ids = token_ids_of(load_tensors(own)) if own.exists() else None
        return SavedDrafter(path, record.algorithm, record.layers, token_ids, True, is_finished)
    mode, saved = load_tensors(state)["modelopt_state_dict"][0]
    shape, depth = saved["config"].get(f"{mode}_architecture_config", {}), data.settings.num_layers
    if mode == "eagle":
        ids = shape.get("eagle_aux_hidden_state_layer_ids")
        algorithm, default = (
            "eagle3",
            presets(depth)["eagle3" if shape["use_aux_hidden_state"] else "final"],
        )
    else:
        ids, algorithm = shape.get("target_layer_ids"), shape.get("projector_type") or mode
        default = spread_layers(shape.get("num_hidden_layers", DFLASH_LAYERS), depth)
    layers = layers_from_block_ids(ids, path) if ids else tuple(default)
    token_ids = saved_token_ids(path, "eagle_module.d2t")
    return SavedDrafter(path, algorithm, layers, token_ids, True, is_finished)


def _checkpoints(output: Path) -> dict[int, Path]:
    matches = filter(None, map(_STEP_FOLDER.fullmatch, list_folder(output)))
    return {int(m[1]): output / m[0] for m in matches if (output / m[0] / _STATE_FILE).exists()}


def _unservable(algorithm: str, layers: tuple[int, ...], given: dict[str, Any]) -> str | None:
    if algorithm == "domino":
        return "it has no Domino"
    if not layers:
        return "ModelOpt exports EAGLE as EAGLE-3, and this one reads no layers"
    return unservable_markov_head(given.get(f"{_DFLASH}.markov_head_type"))


def _yaml_text(text: str) -> str:
    """Quote a value unless it is a plain path, since ModelOpt parses overrides as YAML."""
    is_plain_path = re.fullmatch(r"[\w./-]*/[\w./-]*", text)
    return text if is_plain_path else json.dumps(text, ensure_ascii=False)
