"""Runs speculators on a run's samples and teacher. Importing this imports speculators."""

import contextlib
import functools
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from speculators.convert import entrypoints
from speculators.train import checkpointer, cli, dataloader, distributed
from speculators.train.config import TrainConfig
from torch.utils.data import DataLoader

from hsdump.dataset.dataset import Item
from hsdump.dataset.teacher.weight_files import WEIGHTS_FILE, reading
from hsdump.store.states.layout import POST, PRE
from hsdump.training.run import TrainingRun
from hsdump.training.samples import Collate, Samples
from hsdump.training.teacher.folder import is_plain
from hsdump.training.teacher.proof import TrainerTeacher
from hsdump.training.trainers import on_cpu, speculators, speculators_windows
from hsdump.training.trainers.base import StoppedError
from hsdump.training.trainers.hooks import hook_point, replaced


def run_speculators(run: TrainingRun) -> None:
    config = TrainConfig.resolve(run.launch.args)
    config.verifier.verifier_name_or_path = str(run.teacher.path)
    # Its own norm takes the state before it, on the GPU. Any other norm is applied by hsdump.
    norm = run.engine.norm if run.engine else None
    applies_norm = run.launch.algorithm != "mtp" and is_plain(norm) and PRE in run.data.slots
    last_state = PRE if applies_norm else POST
    build = hook_point(cli, "build_draft_model")
    splits: dict[str, Samples] = {}
    has_blocks = run.launch.algorithm in speculators_windows.BLOCK_FAMILY
    convert = speculators_windows.to_block_sample if has_blocks else speculators.to_sample
    hooks = contextlib.ExitStack()

    def build_and_prove(args: Any, *others: Any) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            if args.from_pretrained:
                args.from_pretrained = _with_our_teacher(run, args, Path(folder))
            drafter = build(args, *others)
        verifier = drafter.config.speculators_config.verifier
        verifier.name_or_path, verifier.architectures = run.target.model, run.teacher.architectures
        run.prove(_complete_teacher(run, drafter, last_state), last_state)
        if run.launch.takes_steps:
            reach = speculators_windows.reach_of(drafter, run.launch.algorithm, args.ttt_steps)
            samples = run.samples(last_state, reach, drafter.draft_vocab_size)
            splits.update(zip(("train", "val"), samples, strict=True))
        if has_blocks:
            hooks.enter_context(speculators_windows.own_anchors(drafter))
        return drafter

    def dataset(*, split: str, hidden_states_dtype: Any, **_: Any) -> Any:
        ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        part: Any = splits[split].filled_to(ranks)  # gets the attributes that its loader reads
        part.approx_lengths, part.hidden_states_dtype = part.lengths(), hidden_states_dtype
        return part

    def loader(samples: Samples, *, collate_fn: Any, **others: Any) -> _DecodingLoader:
        return _DecodingLoader(samples, collate_fn=Collate(convert, collate_fn), **others)

    interrupted = run.launch.output / speculators.INTERRUPTED / WEIGHTS_FILE
    before = _changed_at(interrupted)
    with (
        contextlib.nullcontext() if on_cpu.has_accelerator() else on_cpu.speculators_on_cpu(),
        replaced(cli, build_draft_model=build_and_prove),
        replaced(dataloader, ArrowDataset=dataset, DataLoader=loader),
        replaced(checkpointer.BaseCheckpointer, cleanup_keep_only_best=_remove_other_epochs),
        hooks,
    ):
        cli.main(config)
    if _changed_at(interrupted) != before:  # speculators itself returns as if it had finished
        raise StoppedError


class _DecodingLoader(DataLoader[Item]):
    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        device = hook_point(distributed, "get_local_rank")()
        return (batch.to(device) for batch in super().__iter__())


def native_mtp_weights(checkpoint: Path, teacher: Path) -> dict[str, torch.Tensor]:
    """Return the teacher folder's tensors, with the trained ones under the target's own names."""
    from speculators.cli import stitch

    trained = hook_point(stitch, "_unfuse_moe_experts")(load_file(checkpoint / WEIGHTS_FILE))
    native = {hook_point(stitch, "_remap_key")(name): each for name, each in trained.items()}
    frozen = load_file(teacher / WEIGHTS_FILE)
    return {name: each for name, each in frozen.items() if not name.startswith("mtp.")} | native


def _with_our_teacher(run: TrainingRun, args: Any, folder: Path) -> str:
    """Link a drafter into `folder`, under a config that names this run's teacher."""
    source, teacher = args.from_pretrained, str(run.teacher.path)
    if not Path(source).is_dir():
        from huggingface_hub import snapshot_download

        with reading(source):
            source = snapshot_download(source, allow_patterns=["*.json", "*.safetensors", "*.bin"])
    converted = str(folder / "converted")
    source = Path(entrypoints.maybe_convert_external_checkpoint(source, teacher, None, converted))
    config = json.loads((source / "config.json").read_bytes())
    config["speculators_config"]["verifier"]["name_or_path"] = teacher
    if args.hidden_states_dtype == "float32":  # without autocast, the weights must match the states
        config["dtype"] = "float32"
    for path in source.iterdir():
        if path.name != "config.json":
            (folder / path.name).symlink_to(path.absolute())
    (folder / "config.json").write_text(json.dumps(config), "utf-8")
    return str(folder)


def _complete_teacher(run: TrainingRun, drafter: Any, last_state: str) -> TrainerTeacher:
    """Add what a teacher folder cannot say. A plain model's drafter gets no hook."""
    teacher = run.teacher.teacher
    if (
        run.launch.algorithm == "mtp"
    ):  # it has no teacher, but must get the state that the head does
        head = hook_point(drafter, "lm_head")
        return TrainerTeacher(lambda item: teacher.finish(head(_last(item, head))), head.weight)
    norm, head = hook_point(drafter, "verifier_norm"), hook_point(drafter, "verifier_lm_head")
    token_ids = drafter.t2d.nonzero().flatten() if drafter.use_draft_vocab else None
    if last_state == POST:
        norm.register_forward_hook(lambda _, inputs, __: inputs[0])
    elif run.engine and run.engine.norm:  # a drafter's own config may have another
        norm.variance_epsilon = run.engine.norm.eps
    if not teacher.is_head_alone:
        finish = functools.partial(teacher.finish, token_ids=token_ids)
        head.register_forward_hook(lambda _, __, product: finish(product))
    return TrainerTeacher(lambda item: head(norm(_last(item, head))), head.weight, token_ids)


def _last(item: Item, head: Any) -> torch.Tensor:
    return speculators.to_sample(item)["verifier_last_hidden_states"].to(head.weight)


def _remove_other_epochs(saver: Any, best_epoch: int) -> None:
    """For --save-best. speculators' own would remove all else in the folder, the record too."""
    if torch.distributed.is_initialized() and torch.distributed.get_rank():
        return
    for path in saver.path.iterdir():
        if path.name.isdecimal() and int(path.name) != best_epoch:
            shutil.rmtree(path)


def _changed_at(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None
