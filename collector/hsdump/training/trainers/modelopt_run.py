"""Runs ModelOpt's script on a run's samples and teacher. Importing this imports ModelOpt."""

import functools
import importlib
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import modelopt.torch.opt as mto
import torch
import transformers
from modelopt.torch.speculative import utils
from modelopt.torch.speculative.eagle.utils import EagleOfflineDataCollator
from safetensors.torch import load

from hsdump.common.errors import UsageError
from hsdump.dataset.dataset import Item
from hsdump.dataset.teacher.target import Teacher
from hsdump.dataset.teacher.weight_files import WEIGHTS_FILE, reading
from hsdump.store.states.layout import POST
from hsdump.training.record import RunRecord
from hsdump.training.run import TrainingRun
from hsdump.training.samples import Collate
from hsdump.training.teacher.proof import TrainerTeacher
from hsdump.training.trainers.hooks import hook_point, replaced
from hsdump.training.trainers.launch import EAGLE_DRAFTS, VLLM_LAYERS, Reach, Servable

_NO_LABEL = -100
_STATES, _LOGITS = "base_model_hidden_states", "base_model_logits"


def run_modelopt(run: TrainingRun, teacher_override: str) -> None:
    script, limits = _find_script(run.config.script), []

    def no_data(_: Any, data_args: Any, **__: Any) -> dict[str, Any]:
        limits.append(data_args.sample_size)
        return {}

    with replaced(
        sys,
        path=[str(script.parent), *sys.path],
        argv=[str(script), *run.launch.args, teacher_override],
    ):
        main = importlib.import_module(script.stem)
        # Before Python 3.12 this class cannot be pickled, so no checkpoint could be saved.
        hook_point(main, "HfTrainingArguments").__module__ = main.__name__
        validating = type("Trainer", (_Validating, hook_point(main, "EagleTrainerWithAccLog")), {})

        def make_trainer(*, model: Any, args: Any, **others: Any) -> Any:
            trainer = validating(
                model=model, args=args, **_data(run, model, args, *limits), **others
            )
            trainer.add_callback(_SaveAndValidateEachEpoch(run.validates))
            return trainer

        with replaced(
            main, make_speculative_data_module=no_data, EagleTrainerWithAccLog=make_trainer
        ):
            main.train()


def to_sample(uses_mask: bool, dtype: Any, item: Item) -> dict[str, Any]:
    ids = item["input_ids"]
    return {
        "input_ids": ids,
        "labels": torch.cat([ids[1:], ids.new_tensor([_NO_LABEL])]),
        "attention_mask": torch.ones_like(ids),
        "loss_mask": item["loss_mask"] if uses_mask else torch.ones_like(ids),
        "aux_hidden_states": item["aux_hidden_states"].flatten(1).to(dtype),
        _STATES: item["hidden_states"].to(dtype),
        "base_hidden_prenorm": False,
    }


def export_drafter(checkpoint: Path, record: RunRecord) -> Servable:
    mto.enable_huggingface_checkpointing()
    with reading(str(checkpoint)):
        model = utils.load_vlm_or_llm(str(checkpoint), dtype="auto")
    with tempfile.TemporaryDirectory() as folder:
        hook_point(model, "get_exporter")().export(folder)
        config = json.loads(Path(folder, "config.json").read_bytes())
        weights = load(Path(folder, WEIGHTS_FILE).read_bytes())
    config[VLLM_LAYERS] = list(record.layers)
    if record.algorithm == "eagle3":
        # ModelOpt's export adds a YaRN that the drafter was not trained with, at every position.
        rope = model.eagle_config.rope_parameters
        scaling = None if rope["rope_type"] == "default" else rope
        config |= {"rope_scaling": scaling, "rope_theta": rope["rope_theta"]}
        return Servable(config, weights, "eagle3", EAGLE_DRAFTS)
    drafts = config["block_size"] - (not config.get("sample_from_anchor"))
    return Servable(config, weights, "dspark" if record.algorithm == "dspark" else "dflash", drafts)


class _Validating(transformers.Trainer):
    """ModelOpt's drafters compute their loss only in training mode."""

    def prediction_step(self, model: Any, inputs: Any, *_: Any, **__: Any) -> Any:
        inputs = self._prepare_inputs(inputs)
        device = inputs["input_ids"].device
        gpus = [] if device.type == "cpu" else [device]
        with torch.no_grad(), torch.random.fork_rng(gpus), self.compute_loss_context_manager():
            torch.manual_seed(0)  # so that DFlash draws the same anchors for every checkpoint
            return model.train()(**inputs).loss.detach(), None, None


class _SaveAndValidateEachEpoch(transformers.TrainerCallback):
    """This also acts on the last step, where that is inside an epoch."""

    def __init__(self, validates: bool) -> None:
        self._validates = validates

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save = True
        control.should_evaluate |= self._validates


def _data(run: TrainingRun, model: Any, args: Any, sample_size: int) -> dict[str, Any]:
    """Prove the model's teacher, and return the Trainer's arguments for the data."""
    config = getattr(model, "eagle_config", None) or getattr(model, "dflash_config", None)
    if not config:
        raise UsageError("hsdump feeds ModelOpt's EAGLE and DFlash recipes, and this is neither")
    if run.config.window and not args.answer_only_loss:
        raise UsageError("--window needs the mask: leave out training.answer_only_loss=false")
    convert = functools.partial(to_sample, args.answer_only_loss, model.dtype)
    run.prove(_complete_teacher(run.teacher.teacher, model, convert), POST)
    size = getattr(config, "draft_vocab_size", config.vocab_size)
    train, validation = run.samples(POST, Reach(), size)
    if sample_size > 0:
        train = train.take(range(min(sample_size, len(train))))
    step = args.per_device_eval_batch_size * args.world_size  # a smaller rest would be dropped
    return {
        "train_dataset": train,
        "eval_dataset": validation.filled_to(step) if len(validation) else None,
        "data_collator": Collate(convert, EagleOfflineDataCollator(args.training_seq_len)),
    }


def _complete_teacher(
    teacher: Teacher, model: Any, convert: Callable[[Item], dict[str, Any]]
) -> TrainerTeacher:
    """Hand ModelOpt the logits, where the head alone does not give them."""
    head = hook_point(model, "_base_model_lm_head")

    @torch.no_grad()
    def logits(states: torch.Tensor) -> torch.Tensor:
        return teacher.finish(head(states.to(head.weight.dtype)))

    def add_logits(_: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        given = kwargs["base_model_outputs"]
        return args, kwargs | {"base_model_outputs": {**given, _LOGITS: logits(given[_STATES])}}

    if not teacher.is_head_alone:
        model.register_forward_pre_hook(add_logits, with_kwargs=True)
    device = head.weight.device
    return TrainerTeacher(lambda item: logits(convert(item)[_STATES].to(device)), head.weight)


def _find_script(named: Path) -> Path:
    for path in named, named / "main.py", named / "examples/speculative_decoding/main.py":
        if path.is_file() and b"make_speculative_data_module" in path.read_bytes():
            return path.absolute()
    raise UsageError(
        f"found no training script of ModelOpt's at {named.absolute()}. Its package has none: "
        "`git clone https://github.com/NVIDIA/Model-Optimizer`, and give that folder as --script"
    )
