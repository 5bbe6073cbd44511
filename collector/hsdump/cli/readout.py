import argparse
import dataclasses
import json

from hsdump.cli.flags import add_flags, read_flags
from hsdump.jobs.generate.config import ReadoutConfig


def configure(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, ReadoutConfig, aliases={"input_file": "-i", "output_file": "-o"})


def execute(args: argparse.Namespace) -> int:
    config = read_flags(args, ReadoutConfig)
    from hsdump.jobs.generate.readout import readout

    summary = readout(config)
    print(json.dumps(dataclasses.asdict(summary)))
    return summary.exit_status(strict=config.strict)
