"""Settings and hooks that let the trainers run without a GPU."""

import contextlib
import inspect
import os
from collections.abc import Iterator
from types import SimpleNamespace

from hsdump.common.lazy import torch
from hsdump.training.trainers.hooks import hook_point, replaced

# The trainers' defaults need GPU kernels, and bf16 is slow on most CPUs.
SPECULATORS_SETTINGS = {
    "hidden_states_dtype": "float32",
    "draft_attn_impl": "sdpa",
    "loss_implementation": "eager",
    "optimizer": "adamw",
    "num_workers": "0",
}
SPECFORGE_SETTINGS = {
    "model.torch_dtype": "float32",
    "training.attention_backend": "sdpa",
    "training.fsdp_sharding": "NO_SHARD",
}
MODELOPT_SETTINGS = {"training.bf16": "false", "training.tf32": "false"}
MODELOPT_EAGLE = {"eagle.eagle_use_torch_compile": "false"}  # compiling takes minutes on a CPU


def has_accelerator() -> bool:
    return torch.accelerator.is_available()


@contextlib.contextmanager
def speculators_on_cpu() -> Iterator[None]:
    from speculators.train import checkpointer, cli, distributed

    def set_up_with_gloo() -> None:
        if "LOCAL_RANK" in os.environ:
            torch.distributed.init_process_group("gloo")
            rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
            vars(distributed).update(_is_distributed=True, _rank=rank, _world_size=size)
            hook_point(distributed, "_init_sp_process_groups")(rank, size, 1)

    with (
        replaced(distributed, _local_rank="cpu"),  # which is the trainer's device
        replaced(cli, maybe_setup_distributed=set_up_with_gloo),
        replaced(checkpointer, get_current_device=lambda: "cpu"),
        replaced(torch.accelerator, synchronize=lambda: None),
    ):
        yield


@contextlib.contextmanager
def specforge_on_cpu() -> Iterator[None]:
    """Replace the Triton kernel of SpecForge's EAGLE-3 loss by its reference implementation."""
    from specforge.algorithms.eagle3 import model
    from specforge.core import loss

    reference = inspect.unwrap(hook_point(loss, "_compute_loss"))  # not compiled
    with replaced(model, LogSoftmaxLoss=SimpleNamespace(apply=reference)):
        yield
