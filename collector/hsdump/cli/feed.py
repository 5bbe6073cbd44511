"""`hsdump feed`."""

import argparse

from hsdump.cli.flags import add_flags, read_flags
from hsdump.jobs.feed.options import FeedConfig


def configure(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, FeedConfig, positional="dump")


def execute(args: argparse.Namespace) -> int:
    config = read_flags(args, FeedConfig)
    from hsdump.jobs.feed.feed import feed

    feed(config)
    return 0
