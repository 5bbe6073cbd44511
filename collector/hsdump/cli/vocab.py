"""`hsdump vocab`."""

import argparse

from hsdump.cli.flags import add_flags, read_flags
from hsdump.common.terminal import printable
from hsdump.training.export.options import VocabConfig


def configure(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, VocabConfig, positional="dump")


def execute(args: argparse.Namespace) -> int:
    from hsdump.training.vocab import vocab

    result = vocab(read_flags(args, VocabConfig))
    lines = [
        f"These {len(result.token_ids):,} tokens cover {result.coverage:.2%} of the trained ones.",
        *(f"Wrote {path}" for path in result.files),
        result.advice.text(),
    ]
    print(printable("\n".join(lines), keep="\n"))
    return 0
