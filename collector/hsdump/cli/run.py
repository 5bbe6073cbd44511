import argparse

from hsdump.cli.flags import add_flags, read_flags
from hsdump.jobs.config import RunConfig, SubmitConfig


def configure(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, RunConfig)


def execute(args: argparse.Namespace) -> int:
    config = read_flags(args, SubmitConfig).run_config
    from hsdump.jobs.api import run
    from hsdump.jobs.job import report

    return report(run(config), strict=config.strict)
