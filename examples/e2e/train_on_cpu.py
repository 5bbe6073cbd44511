"""`python -m speculators.train`, with the same flags, on a machine without a GPU."""

import sys
from unittest import mock

# The trainer's defaults need GPU kernels, and bf16 is slow on most processors.
CPU_FLAGS = [
    *("--hidden-states-dtype", "float32", "--draft-attn-impl", "sdpa"),
    *("--loss-implementation", "eager", "--optimizer", "adamw", "--num-workers", "0"),
]


def train(flags: list[str]) -> None:
    from speculators.train import cli
    from speculators.train.config import TrainConfig

    with (
        mock.patch("speculators.train.trainer.get_local_rank", return_value="cpu"),  # its device
        mock.patch("torch.accelerator.synchronize"),
    ):
        cli.main(TrainConfig.resolve([*CPU_FLAGS, *flags]))


if __name__ == "__main__":
    train(sys.argv[1:])
