"""The adapter for SGLang's SpecForge, whose layer ids count blocks from 0."""

import contextlib
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hsdump.common.commit import list_folder
from hsdump.common.errors import UsageError
from hsdump.common.globs import matching_in
from hsdump.common.layers import presets, spread_layers
from hsdump.common.lazy import torch
from hsdump.common.outages import is_file
from hsdump.dataset.teacher.weight_files import WeightFiles, find_file, reading
from hsdump.store.dump.settings import DumpSettings
from hsdump.store.states.conversation import Conversation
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
    EAGLE_DRAFTS,
    VLLM_LAYERS,
    Launch,
    RowRule,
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
    parse_overrides,
    read_config,
    read_json,
    take_flags,
)

if TYPE_CHECKING:
    from hsdump.training.data import TrainingData
    from hsdump.training.run import TrainingRun

DRAFT_CONFIG = "draft-config.json"  # in hsdump's folder: SpecForge's checkpoints hold no config
MODEL, DEPTH = "model.target_model_path", "model.draft_num_hidden_layers"
DRAFT, WARM_START = "model.draft_model_config", "model.draft_checkpoint_path"
RESUME, MAPPING = "training.resume_from", "model.vocab_mapping_path"
_DATA, _VALIDATION = "data.hidden_states_path", "data.eval_hidden_states_path"
_LENGTH, _RANKS = "data.max_length", "deployment.trainer.nproc_per_node"
# In a draft config:
_EAGLE_LAYERS = "eagle_config.eagle_aux_hidden_state_layer_ids"
_DFLASH_LAYERS = "dflash_config.target_layer_ids"
_READS_LAST_STATE = {"eagle3": True, "dspark": True, "dflash": False, "domino": False}
_DSPARK_KEYS = (
    "mask_token_id",
    "markov_rank",
    "enable_confidence_head",
    "confidence_head_with_markov",
)
STATE_FILE, _STEP_FOLDER = "training_state.pt", re.compile(r".+-step(\d+)")


class SpecForgeTrainer(RunnableTrainer):
    name = distribution = "specforge"
    version = "0.2.0"
    formats = ("specforge", "specforge-dflash")

    def advise(self, root: Path, settings: DumpSettings, sizes: Sizes) -> Advice:
        ids, notes = block_ids(settings.layers, "SpecForge")
        if settings.format == "specforge":
            strategy = "eagle3"
            notes.append(f"Its draft config must have {_EAGLE_LAYERS} = {ids}.")
            notes.append(f"For vLLM it also needs {VLLM_LAYERS} = {list(settings.layers)}.")
        else:
            strategy = "dflash"
            notes.append(f"Its draft config must have {_DFLASH_LAYERS} = {ids}.")
            notes.append(f"Leave {DEPTH} unset: it replaces those ids.")
            others = "domino or dspark" if settings.final_state else "domino"
            notes.append(f"The strategy can also be {others}.")
            if barely_trained := int((sizes.num_trained < 2).sum()):
                notes.append(
                    "Warning: SpecForge stops at a conversation without two consecutive trained "
                    f"tokens, and this dump has at least {barely_trained:,}. `hsdump train` "
                    "leaves such rows out."
                )
        overrides = [
            f"{MODEL}={settings.model}",
            f"{_DATA}={root}",
            f"{_LENGTH}={sizes.num_tokens.max(initial=BATCH_LENGTH)}",
            f"training.strategy={strategy}",
        ]
        lead = "Train with `specforge train -c CONFIG` and these overrides:"
        return Advice(lead, [[override] for override in overrides], notes)

    def vocabulary_paths(self, folder: Path, size: int) -> list[Path]:
        return [folder / f"vocab-mapping-{size}.pth"]

    def vocabulary_advice(self, folder: Path, size: int) -> Advice:
        return Advice(
            "Add this to SpecForge's overrides:",
            [[f"model.vocab_mapping_path={path}"] for path in self.vocabulary_paths(folder, size)],
            [f"Its draft config must have draft_vocab_size = {size}."],
        )

    def vocabulary_bytes(self, vocabulary: DraftVocabulary) -> list[bytes]:
        mapping = {"d2t": torch.from_numpy(vocabulary.d2t), "t2d": torch.from_numpy(vocabulary.t2d)}
        return [torch_bytes(mapping)]

    def prepare(self, data: "TrainingData", words: list[str]) -> Launch:
        flags, others = take_flags(words, "--config/-c")
        file, overrides = flags.get("config", os.devnull), parse_overrides(others)
        if _DATA in overrides:
            raise data_setting_error(_DATA)
        given = flatten(read_config(file)) | overrides
        validation = Path(given[_VALIDATION]) if _VALIDATION in given else None
        if validation:
            data.validate_on(validation)
        output = Path(given.get("output_dir", "output")).absolute()
        strategy = given.get("training.strategy", "eagle3")
        if strategy not in _READS_LAST_STATE:
            known = ", ".join(_READS_LAST_STATE)
            raise UsageError(f"offline, SpecForge trains {known}, not {strategy}")
        start = _find_start(data, given, strategy, output)
        layers = _choose_layers(data, given, strategy, start)
        defaults = {MODEL: data.settings.model, _LENGTH: BATCH_LENGTH}
        if "WORLD_SIZE" in os.environ and "deployment.trainer.nnodes" not in given:
            defaults[_RANKS] = os.environ["WORLD_SIZE"]
        if not on_cpu.has_accelerator():
            defaults |= on_cpu.SPECFORGE_SETTINGS
        own = [f"{name}={value}" for name, value in defaults.items() if name not in given]
        # SpecForge's parser needs all overrides next to each other.
        theirs = [word for word in others if "=" in word and not word.startswith("-")]
        first = ["train", "--config", file, *(word for word in others if word not in theirs)]
        head = _draft_config(given, start).get("dflash_config.markov_head_type")
        return Launch(
            args=[*first, f"{_DATA}={data.root}", *own, *theirs],
            algorithm=strategy,
            layers=layers,
            reads_last_state=_READS_LAST_STATE[strategy],
            output=output,
            model=given.get(MODEL),
            trust_remote_code=is_on(given.get("model.trust_remote_code")),
            max_length=integer((defaults | given)[_LENGTH], _LENGTH),
            length_setting=_LENGTH,
            start=start,
            how_to_go_on=f"fine-tune it with {WARM_START} and another output_dir",
            takes_steps=not {"--plan", "--help", "-h"} & set(others),
            validation=validation,
            row_rule=None if strategy == "eagle3" else _TWO_IN_A_ROW,
            unservable="it has no Domino" if strategy == "domino" else unservable_markov_head(head),
        )

    def run(self, run: "TrainingRun") -> None:
        from hsdump.training.trainers.specforge_run import run_specforge

        run_specforge(self, run)

    def best_checkpoint(self, output: Path) -> Path | None:
        best = (path for path in matching_in(output, "*-best") if (path / STATE_FILE).exists())
        return next((path.resolve() for path in best), _last_checkpoint(output))

    def export(self, checkpoint: Path, record: RunRecord, teacher: Path) -> Servable:
        config = read_json(str(checkpoint.parent / HSDUMP_FOLDER), DRAFT_CONFIG)
        weights = dict(load_tensors(checkpoint / STATE_FILE)["draft_state_dict"])
        config["rope_theta"] = config["rope_parameters"]["rope_theta"]  # where SGLang looks
        if record.algorithm == "eagle3":
            embeddings = WeightFiles(str(teacher)).read("model.embed_tokens.weight")
            weights.setdefault("embed_tokens.weight", embeddings.to(weights["fc.weight"].dtype))
            config.pop("norm_output", None)  # vLLM takes it to mean that the next step is normed
            if record.draft_vocab_size == config["vocab_size"]:  # vLLM then has no place for it
                del weights["d2t"]
            return Servable(config, weights, "eagle3", EAGLE_DRAFTS)
        if record.algorithm == "dflash":
            return Servable(config, weights, "dflash", config["block_size"] - 1)
        own = config["dflash_config"]
        config |= {name: own[name] for name in _DSPARK_KEYS if name in own}  # where vLLM looks
        return Servable(config, weights, "dspark", config["block_size"])


def layers_key(strategy: str) -> str:
    return _EAGLE_LAYERS if strategy == "eagle3" else _DFLASH_LAYERS


def draft_config_of(drafter: str) -> Path | None:
    """Find a drafter's own config, or for a checkpoint the one that hsdump wrote beside it."""
    with reading(drafter):
        own = find_file(drafter, "config.json")
    beside = Path(drafter).parent / HSDUMP_FOLDER / DRAFT_CONFIG
    return own or (beside if beside.exists() else None)


def _has_two_in_a_row(conversation: Conversation) -> bool:
    trained = conversation.loss_mask != 0
    return bool(np.any(trained[1:] & trained[:-1]))


_TWO_IN_A_ROW = RowRule(
    _has_two_in_a_row, "SpecForge's DFlash family needs two consecutive trained tokens"
)


def _choose_layers(
    data: "TrainingData", given: dict[str, Any], strategy: str, start: SavedDrafter | None
) -> tuple[int, ...]:
    named = _named_layers(data, given, strategy)
    remedy = f"Name those with {layers_key(strategy)} in its draft config, whose ids are one less"
    if start:
        start.keep("the layers", start.layers, named)
        layers, remedy = start.layers, f"Those are the layers of {start.path}: train a new drafter"
    else:
        layers = named or data.default_layers("eagle3" if strategy == "eagle3" else "dflash")
    data.require_states(layers, _READS_LAST_STATE[strategy], remedy)
    if strategy == "eagle3" and len(layers) != 3:
        raise UsageError(f"SpecForge's EAGLE-3 reads three layers. {remedy}")
    return layers


def _named_layers(
    data: "TrainingData", given: dict[str, Any], strategy: str
) -> tuple[int, ...] | None:
    """Read the layers from the user's settings, with the same precedence as SpecForge."""
    if strategy != "eagle3" and DEPTH in given:
        return tuple(spread_layers(integer(given[DEPTH], DEPTH), data.settings.num_layers))
    if strategy == "eagle3" and "model.aux_hidden_state_layer_ids" in given:
        return layers_from_block_ids(given["model.aux_hidden_state_layer_ids"], _EAGLE_LAYERS)
    return _layers_in(_draft_config(given, None), strategy)


def _layers_in(config: dict[str, Any], strategy: str) -> tuple[int, ...] | None:
    key = layers_key(strategy)
    if key in config:
        return layers_from_block_ids(config[key], key)
    return tuple(config[VLLM_LAYERS]) if VLLM_LAYERS in config else None


def _draft_config(given: dict[str, Any], start: SavedDrafter | None) -> dict[str, Any]:
    """Read the user's draft config, or else that of the checkpoint, by dotted names."""
    source = given.get(DRAFT) or (start and draft_config_of(start.path))
    if not source:
        return {}
    source = _local(source)
    if is_file(source):
        return flatten(read_config(source)) if source.endswith(".json") else {}
    with contextlib.suppress(UsageError):  # SpecForge says what is wrong, if it needs this config
        return flatten(read_json(source))
    return {}


def _find_start(
    data: "TrainingData", given: dict[str, Any], strategy: str, output: Path
) -> SavedDrafter | None:
    """A checkpoint in the output folder is resumed: SpecForge alone would delete it."""
    resumed = given.get(RESUME) or _last_checkpoint(output)
    if not (source := resumed or given.get(WARM_START)):
        return None
    source = _local(source)
    folder = Path(source).parent if is_file(source) else Path(source)
    if folder.is_dir():
        folder = (_last_checkpoint(folder) or folder).resolve()
    state = load_tensors(folder / STATE_FILE) if (folder / STATE_FILE).exists() else {}
    if resumed and not (state and RunRecord.folder_for(folder)):
        raise UsageError(
            f"{source} is no checkpoint of this hsdump's, and SpecForge resumes only with the same "
            f"files. Fine-tune it with {WARM_START} and a new output_dir"
        )
    path = str(folder) if folder.is_dir() else source
    d2t = state.get("draft_state_dict", {}).get("d2t")
    token_ids = (None if d2t is None else token_ids_of(d2t)) if state else saved_token_ids(path)
    start = SavedDrafter(path, state.get("strategy", strategy), (), token_ids, bool(resumed))
    start.keep("the strategy", start.algorithm, strategy)
    layers = _layers_in(_draft_config({}, start), strategy) or _named_layers(data, given, strategy)
    if not layers and f"{strategy}_target_layer_ids" in state:
        layers = layers_from_block_ids(state[f"{strategy}_target_layer_ids"], path)
    if not layers and strategy != "eagle3":
        raise UsageError(f"{path} does not say which layers it reads: give its {DRAFT}")
    layers = layers or tuple(presets(data.settings.num_layers)["eagle3"])  # SpecForge's default
    return replace(start, layers=layers, is_finished=bool(resumed) and _is_finished(state, given))


def _is_finished(state: dict[str, Any], given: dict[str, Any]) -> bool:
    limit = given.get("training.max_steps")
    if limit and state["global_step"] >= integer(limit, "training.max_steps"):
        return True
    ends_epoch = state["epoch_samples"] + state["batch_size"] > state["dataset_size"]
    return bool(state["epoch"] + ends_epoch >= state["num_epochs"])


def _last_checkpoint(output: Path) -> Path | None:
    matches = filter(None, map(_STEP_FOLDER.fullmatch, list_folder(output)))
    steps = {int(m[1]): output / m[0] for m in matches if (output / m[0] / STATE_FILE).exists()}
    return steps[max(steps)] if steps else None


def _local(source: object) -> str:
    return os.path.expanduser(str(source).removeprefix("file://"))
