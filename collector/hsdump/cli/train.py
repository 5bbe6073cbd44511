"""`hsdump train`."""

import argparse

from hsdump.cli.flags import add_flags, read_flags
from hsdump.training.options import TrainConfig


def configure(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, TrainConfig, positional="trainer dump")


def execute(args: argparse.Namespace) -> int:
    config = read_flags(args, TrainConfig)
    from hsdump.training.train import train

    return train(config)
