"""`hsdump select`."""

import argparse

from hsdump.cli.flags import add_flags, read_flags
from hsdump.common.terminal import printable
from hsdump.dataset.select.options import SelectConfig


def configure(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, SelectConfig, positional="dumps")
    parser.add_argument("more", nargs="*", default=[], help="More of them, to merge with it.")
    parser.usage = str(parser.usage).replace(" dumps ", " dumps [more ...] ")


def execute(args: argparse.Namespace) -> int:
    args.dumps = [args.dumps, *args.more]
    config = read_flags(args, SelectConfig)

    from hsdump.dataset.select.select import select

    result = select(config)
    chosen = sum(view.conversations for view in result.views)
    lines = [f"Chose {chosen:,} of {result.planned:,} planned conversations."]
    lines += [f"  {flag} left out {count:,}" for flag, count in result.left_out.items()]
    lines += [
        f"{view.root}: {view.conversations:,} with {view.tokens:,} tokens, "
        f"{view.trained_tokens:,} of them trained"
        for view in result.views
    ]
    print("\n".join(map(printable, lines)))
    return 0
