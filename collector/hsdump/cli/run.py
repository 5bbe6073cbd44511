import argparse
from typing import TYPE_CHECKING

from hsdump.cli.flags import add_flags, read_flags
from hsdump.config import RunConfig
from hsdump.core.terminal import format_bytes, log
from hsdump.launchers.options import SubmitConfig

if TYPE_CHECKING:
    from hsdump.running.job import RunResult


def configure(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, RunConfig)


def execute(args: argparse.Namespace) -> int:
    from hsdump.running.job import run

    config = read_flags(args, SubmitConfig).run_config
    return report(config, run(config))


def report(config: RunConfig, result: "RunResult") -> int:
    """Print the summary and return the exit status."""
    from hsdump.dump.status import describe

    status = result.status
    print(describe(status))
    if result.conversations:
        seconds = result.seconds
        print(
            f"This run dumped {result.conversations:,} conversations in {seconds:.1f} s: "
            f"{result.tokens:,} tokens ({result.computed_tokens:,} computed), "
            f"{result.tokens / seconds:,.0f} tokens/s, {format_bytes(result.bytes / seconds)}/s."
        )
    if result.advice:
        print(result.advice)
    if not status.dumped + status.pending + status.failed:
        log("error: no row could be dumped; the summary gives the reasons")
    elif not result.complete:
        log("Rows remain or failed. The same command takes them up again.")
    elif config.strict and status.invalid:
        log(f"error: {status.invalid:,} rows are invalid, and --strict is set")
    else:
        return 0
    return 1
