"""`hsdump export`."""

import argparse
import shlex
from collections import Counter

from hsdump.cli.flags import add_flags, read_flags
from hsdump.common.terminal import log, printable
from hsdump.training.export.options import ExportConfig

SHOWN_FAULTS = 10


def configure(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, ExportConfig, positional="dump")


def execute(args: argparse.Namespace) -> int:
    config = read_flags(args, ExportConfig)

    from hsdump.training.export.export import export

    result = export(config)
    for message in result.damaged[:SHOWN_FAULTS]:
        log(f"error: {message}")
    lines = [
        f"Exported {result.exported:,} of {result.planned:,} conversations ({result.added:,} new)."
    ]
    details = {failure.reason: failure.detail for failure in result.failures.values()}
    for reason, count in Counter(failure.reason for failure in result.failures.values()).items():
        lines.append(f"  {count:,} failed with {reason}, such as: {printable(details[reason])}")
    if result.damaged:
        repair = f"hsdump verify --repair {shlex.quote(str(config.dump))}"
        lines.append(
            f"  Damaged units left out: {len(result.damaged):,}. Run `{repair}`, dump them again, "
            "then export again."
        )
    elif result.exported + len(result.failures) < result.planned:
        lines.append("  The source is not finished. The same command adds what it gains.")
    print(printable("\n".join([*lines, result.advice]), keep="\n"))
    return 0 if result.complete else 1
