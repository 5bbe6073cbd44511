"""Runs SpecForge on a run's samples and teacher. Importing this imports SpecForge."""

import contextlib
import functools
import itertools
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from specforge import cli
from specforge.application import resolve_run
from specforge.config import schema
from specforge.runtime.data_plane import feature_store, offline_reader
from specforge.training import assembly, model_loading, model_utils

from hsdump.common.commit import commit_if_changed
from hsdump.common.errors import UsageError
from hsdump.dataset.dataset import Item
from hsdump.dataset.teacher.target import Teacher
from hsdump.dataset.teacher.weight_files import WeightFiles
from hsdump.store.formats.torch_files import SpecForge, SpecForgeDflash, TorchFiles
from hsdump.store.states.layout import POST
from hsdump.training.record import VALIDATION_VIEW
from hsdump.training.run import TrainingRun
from hsdump.training.samples import Samples
from hsdump.training.teacher.folder import EMBEDDINGS_KEY, HEAD_KEY
from hsdump.training.teacher.proof import TrainerTeacher
from hsdump.training.trainers import on_cpu, specforge
from hsdump.training.trainers.base import StoppedError, VocabTrainer
from hsdump.training.trainers.hooks import hook_point, replaced
from hsdump.training.trainers.launch import VLLM_LAYERS, Reach, load_tensors
from hsdump.training.trainers.specforge import DEPTH, DRAFT, DRAFT_CONFIG, MAPPING, WARM_START
from hsdump.training.trainers.user_config import read_config, take_flags

_ONCE_AN_EPOCH = 2**62  # stands in for the interval until the ranks agree on the samples


def run_specforge(trainer: VocabTrainer, run: TrainingRun) -> None:
    with tempfile.TemporaryDirectory() as folder:
        _train(run, _write_config(trainer, run, Path(folder)))


def _train(run: TrainingRun, args: list[str]) -> None:
    build = hook_point(assembly, "build_model_bundle")
    list_files = hook_point(offline_reader, "list_feature_files")
    load_file = hook_point(feature_store, "load_feature_file")
    opened: dict[str, Samples] = {}  # by the path in the config
    convert: Callable[[Item], dict[str, Any]]
    device: torch.device

    def build_and_prove(config: Any, **others: Any) -> Any:
        nonlocal convert, device
        bundle = build(config, **others)
        device = _own_device()
        format = SpecForge if run.launch.algorithm == "eagle3" else SpecForgeDflash
        convert = functools.partial(to_sample, format, getattr(torch, config.model.torch_dtype))
        last_state = POST if run.launch.reads_last_state else None
        if last_state:
            run.prove(_complete_teacher(run.teacher.teacher, bundle, config, convert), last_state)
        train, validation = run.samples(last_state, Reach(), bundle.draft_vocab_size)
        opened[config.data.hidden_states_path] = train.in_export_order(SpecForge.suffix)
        if len(validation):
            opened[config.data.eval_hidden_states_path] = validation
        if config.training.eval_interval == _ONCE_AN_EPOCH:
            config.training.eval_interval = _eval_interval(config.training, len(train))
        return bundle

    def list_samples(path: str) -> list[str]:
        if path not in opened:  # the user's own files to validate on
            return list(list_files(path))
        return [f"{path}#{position}" for position in range(len(opened[path]))]

    def load_sample(name: str) -> Any:
        path, _, position = name.rpartition("#")
        if path not in opened:
            return load_file(name)
        item = opened[path][int(position)]
        return convert(item | item["states"].decode(device))

    with (
        contextlib.nullcontext() if on_cpu.has_accelerator() else on_cpu.specforge_on_cpu(),
        replaced(assembly, build_model_bundle=build_and_prove),
        replaced(offline_reader, list_feature_files=list_samples, load_feature_file=load_sample),
        replaced(feature_store, load_feature_file=load_sample),
    ):
        try:
            status = cli.main(args)
        except ValueError as error:
            if not str(error).startswith("checkpoint "):
                raise
            raise UsageError(
                f"SpecForge cannot resume: {str(error)[:400]}. Give it the settings of that run, "
                f"or {run.launch.how_to_go_on}"
            ) from None
    if status:
        raise StoppedError(status)


def _own_device() -> torch.device:
    """Name this rank's device in full: SpecForge loads in threads, whose default is the first."""
    if not on_cpu.has_accelerator():
        return torch.device("cpu")
    return torch.device(torch.accelerator.current_device_index())


def to_sample(format: type[TorchFiles], dtype: Any, item: Item) -> dict[str, Any]:
    sample = {key: item[key] for key in ("input_ids", "loss_mask")}
    sample[str(format.layers_key)] = item["aux_hidden_states"].flatten(1)[None].to(dtype)
    if "hidden_states" in item:
        sample[format.final_key] = item["hidden_states"][None].to(dtype)
    return sample


def _write_config(trainer: VocabTrainer, run: TrainingRun, scratch: Path) -> list[str]:
    """Write a config that names the teacher folder, a draft config and the data.

    Return SpecForge's command line. The user's overrides stay there, since they may hold keys.
    """
    flags, words = take_flags(run.launch.args[1:], "--config")
    overrides = [word for word in words if "=" in word and not word.startswith("-")]
    options = [word for word in words if word not in overrides]
    start, values = run.launch.start, schema.migrate_legacy_config(read_config(flags["config"]))

    def settle(name: str, value: object) -> None:
        section, key = name.split(".")
        values[section] = (values.get(section) or {}) | {key: value}
        overrides[:] = [word for word in overrides if word.partition("=")[0] != name]

    def resolved() -> Any:
        return schema.apply_overrides(schema.Config.model_validate(values), overrides)

    settle(specforge.MODEL, str(run.teacher.path))
    settle("model.embedding_key", EMBEDDINGS_KEY)
    settle("model.lm_head_key", HEAD_KEY)
    settle("data.hidden_states_path", str(run.data.root))
    settle("data.train_data_path", "")
    settle("data.prompts_path", "")
    if run.validates or run.launch.validation:
        view = run.folder / VALIDATION_VIEW
        settle(
            "data.eval_hidden_states_path", str(view if run.validates else run.launch.validation)
        )
        interval = (values.get("training") or {}).get("eval_interval") or _ONCE_AN_EPOCH
        values["training"] = (values.get("training") or {}) | {"eval_interval": interval}
    if start and start.resumes:
        settle(WARM_START, None)
        settle(specforge.RESUME, start.path)
    elif start and start.token_ids is None and run.launch.algorithm == "eagle3":
        settle(WARM_START, str(_with_mapping(start.path, run.data.settings.vocab_size, scratch)))
    elif start:
        settle(WARM_START, start.path)
    saved = specforge.draft_config_of(start.path) if start else None
    if saved and start and (start.resumes or not resolved().model.draft_model_config):
        settle(DEPTH, None)
        settle(DRAFT, str(saved))
    config = resolved()
    _require_one_process(config)
    # A resume must name the very files that its checkpoint was trained with.
    home = run.teacher.path.parent
    draft = _draft_config(run, config)
    text = saved.read_bytes() if saved and start and start.resumes else _as_json(draft)
    commit_if_changed(run.folder, run.folder / DRAFT_CONFIG, text)
    settle(DEPTH, None)
    settle(DRAFT, str(home / DRAFT_CONFIG))
    if mapping := _vocabulary(trainer, run, config, draft.draft_vocab_size, home):
        settle(MAPPING, str(mapping))
    (scratch / "config.json").write_text(json.dumps(values, default=str), "utf-8")
    return ["train", "--config", str(scratch / "config.json"), *options, *overrides]


def _with_mapping(drafter: str, vocab_size: int, scratch: Path) -> Path:
    """SpecForge needs a mapping even for the whole vocabulary, and vLLM's drafters have none."""
    files = WeightFiles(drafter)
    weights = {"d2t": torch.zeros(vocab_size).long(), "t2d": torch.ones(vocab_size).bool()}
    weights |= {name: files.read(name) for name in files.names}
    torch.save({"draft_state_dict": weights}, scratch / specforge.STATE_FILE)
    return scratch / specforge.STATE_FILE


def _require_one_process(config: Any) -> None:
    ranks = config.deployment.trainer.nnodes * config.deployment.trainer.nproc_per_node
    if config.deployment.mode == "disaggregated" or (ranks > 1 and "WORLD_SIZE" not in os.environ):
        raise UsageError(
            "the workers that SpecForge starts itself could not read a dump. Use its colocated "
            "mode, and start it with `torchrun --nproc-per-node N -m hsdump train specforge ...`"
        )


def _draft_config(run: TrainingRun, config: Any) -> Any:
    """Resolve the draft config, and add what `specforge export` needs for a right drafter."""
    provider = resolve_run(config).algorithm.providers.model.draft_config
    draft, launch = model_loading.resolve_draft_config(config, provider=provider), run.launch
    section, name = specforge.layers_key(launch.algorithm).split(".")
    own = {**(getattr(draft, section, None) or {}), name: [layer - 1 for layer in launch.layers]}
    if launch.algorithm != "eagle3":
        own["mask_token_id"] = _mask_token(config, own.get("mask_token_id"), draft.vocab_size)
    setattr(draft, section, own)
    setattr(draft, VLLM_LAYERS, list(launch.layers))
    full_size, start = run.data.settings.vocab_size, launch.start
    draft.draft_vocab_size = min(draft.draft_vocab_size, full_size)
    if start and launch.algorithm == "eagle3":
        draft.draft_vocab_size = full_size if start.token_ids is None else len(start.token_ids)
    return draft


def _as_json(draft: Any) -> bytes:
    return str(draft.to_json_string()).encode()


def _mask_token(config: Any, in_draft_config: int | None, vocab_size: int) -> int:
    from transformers import AutoTokenizer

    explicit = in_draft_config if config.model.mask_token_id is None else config.model.mask_token_id
    tokenizer = None
    if explicit is None:
        model = config.model
        tokenizer = AutoTokenizer.from_pretrained(
            model.target_model_path, trust_remote_code=model.trust_remote_code
        )
    resolve = model_utils.resolve_mask_token_id
    return int(resolve(explicit=explicit, tokenizer=tokenizer, embedding_vocab_size=vocab_size))


def _vocabulary(
    trainer: VocabTrainer, run: TrainingRun, config: Any, size: int, folder: Path
) -> Path | None:
    """Write EAGLE-3's draft vocabulary, unless the user gives one. A checkpoint keeps its own."""
    start, full_size = run.launch.start, run.data.settings.vocab_size
    if run.launch.algorithm != "eagle3":
        return None
    if given := config.model.vocab_mapping_path:
        if start:
            start.keep_vocabulary(full_size, None, load_tensors(given)["d2t"])
        return None
    if size == full_size:
        return None
    (path,) = trainer.vocabulary_paths(folder, size)
    if not (start and start.resumes and path.exists()):
        run.data.request_vocabulary(trainer, size, folder, start.token_ids if start else None)
        run.data.write_vocabulary()
    return path


def _complete_teacher(
    teacher: Teacher, bundle: Any, config: Any, convert: Callable[[Item], dict[str, Any]]
) -> TrainerTeacher:
    """Add the bias, scale and cap, which a teacher folder cannot say."""
    if config.training.strategy == "dspark":
        head = hook_point(bundle.model, "lm_head")
        if not teacher.is_head_alone:
            _finish_dspark_teacher(teacher, bundle.model)

        def dspark_logits(item: Item) -> torch.Tensor:
            return teacher.finish(head(convert(item)[SpecForgeDflash.final_key][0].to(head.weight)))

        return TrainerTeacher(dspark_logits, head.weight)
    head = bundle.target_head
    linear = hook_point(head, "fc")
    if config.model.torch_dtype != "bfloat16":  # SpecForge has rounded it to that in any case
        size = len(linear.weight)
        linear.weight.data = teacher.head[:size].to(bundle.draft_model.fc.weight)
    if not teacher.is_head_alone:
        if config.training.compact_teacher:
            raise UsageError("training.compact_teacher would lose this model's logit scale or cap")
        head.register_forward_hook(lambda _, __, product: teacher.finish(product))
    return TrainerTeacher(
        lambda item: head(convert(item)[SpecForge.final_key][0].to(linear.weight)), linear.weight
    )


def _finish_dspark_teacher(teacher: Teacher, model: Any) -> None:
    """DSpark calls one head for the drafter's logits, and then again for the teacher's."""
    chunk_terms = hook_point(model, "_dspark_objective_chunk_terms")

    def with_finished_teacher(*args: Any) -> Any:
        calls = itertools.count()
        with model.lm_head.register_forward_hook(
            lambda _, __, product: teacher.finish(product) if next(calls) else product
        ):
            return chunk_terms(*args)

    model._dspark_objective_chunk_terms = with_finished_teacher


def _eval_interval(training: Any, num_samples: int) -> int:
    """Validate after each epoch, if the last step is then validated too. Else only after that."""
    shares = training.sp_ulysses_size * training.sp_ring_size  # of one sequence, among ranks
    ranks = torch.distributed.get_world_size() // shares
    per_step = training.accumulation_steps * shares
    batches = -(-num_samples // ranks) // training.batch_size
    total = batches * training.num_epochs // per_step
    total = max(min(total, training.max_steps or total), 1)
    epoch = max(batches // per_step, 1)
    return int(total if total % epoch else epoch)
