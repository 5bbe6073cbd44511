import argparse

from hsdump.cli.flags import add_flags, read_flags
from hsdump.common.terminal import log, printable
from hsdump.jobs.send.options import SendConfig


def configure(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, SendConfig, aliases={"model_card": "--model_card"})


def execute(args: argparse.Namespace) -> int:
    config = read_flags(args, SendConfig)
    from hsdump.jobs.send.send import send
    from hsdump.store.dump.status import describe_note

    result = send(config)
    outcomes = [f"{count:,} {name}" for name, count in sorted(result.rows.items()) if count]
    print(f"{result.rows.total():,} rows: {', '.join(outcomes) or 'the input is empty'}.")
    for note, count in result.notes.items():
        print(printable(f"{describe_note(note, count)} First: {result.examples[note]}"))
    if result.missing_files:
        print(f"{result.missing_files:,} input files were missing.")
    if not result.complete:
        log("Rows remain or failed. The same command takes them up again.")
    elif not result.rows["dumped"] + result.rows["dumped before"]:
        log("error: no row could be dumped")
    else:
        return 0
    return 1
