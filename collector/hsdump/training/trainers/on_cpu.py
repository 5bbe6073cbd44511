"""Settings and patches that let speculators and SpecForge train without a GPU."""

import contextlib
import inspect
from collections.abc import Iterator
from types import SimpleNamespace

from hsdump.common.lazy import mock, torch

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


def has_accelerator() -> bool:
    return torch.accelerator.is_available()


@contextlib.contextmanager
def speculators_on_cpu() -> Iterator[None]:
    from speculators.train import cli

    set_up, join = cli.maybe_setup_distributed, torch.distributed.init_process_group

    def set_up_with_gloo() -> None:
        with (
            mock.patch("torch.accelerator.set_device_index"),
            mock.patch("torch.accelerator.current_accelerator", return_value=torch.device("cpu")),
            mock.patch("torch.distributed.init_process_group", lambda *_, **__: join("gloo")),
        ):
            set_up()

    with (
        mock.patch("speculators.train.trainer.get_local_rank", return_value="cpu"),  # its device
        mock.patch("speculators.train.checkpointer.get_current_device", return_value="cpu"),
        mock.patch("torch.accelerator.synchronize", lambda: None),
        mock.patch.object(cli, "maybe_setup_distributed", set_up_with_gloo),
    ):
        yield


@contextlib.contextmanager
def specforge_on_cpu() -> Iterator[None]:
    """Replace the Triton kernel of SpecForge's EAGLE-3 loss by its reference implementation."""
    from specforge.core.loss import _compute_loss

    reference = SimpleNamespace(apply=inspect.unwrap(_compute_loss))  # not compiled
    with mock.patch("specforge.algorithms.eagle3.model.LogSoftmaxLoss", reference):
        yield
