import argparse
import dataclasses
import json

from hsdump.cli.flags import add_flags, read_flags
from hsdump.jobs.generate.config import GenerateConfig


def configure(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, GenerateConfig, aliases={"input_file": "-i", "output_file": "-o"})


def execute(args: argparse.Namespace) -> int:
    config = read_flags(args, GenerateConfig)
    from hsdump.jobs.generate.generate import generate

    summary = generate(config)
    print(json.dumps(dataclasses.asdict(summary)))
    return summary.exit_status(strict=config.strict)
