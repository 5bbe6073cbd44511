import argparse
import os
import shlex
import sys

from hsdump.cli.flags import add_flags, read_flags
from hsdump.common.terminal import log, printable
from hsdump.jobs.config import SubmitConfig


def configure(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, SubmitConfig)
    parser.add_argument(
        "--dry-run", action="store_true", help="Plan and print the script, but submit nothing."
    )


def execute(args: argparse.Namespace) -> int:
    from hsdump.jobs.api import submit
    from hsdump.store.dump.status import describe

    config = read_flags(args, SubmitConfig)
    submission = submit(config, dry_run=args.dry_run)
    status, script = submission.status, submission.script
    (log if args.dry_run else print)(describe(status))
    if status.rows == status.skipped + status.invalid:
        log("error: no row could be planned, so nothing was submitted")
        return 1
    if config.strict and status.invalid:
        log(f"error: --strict, and {status.invalid:,} rows are invalid, so nothing was submitted")
        return 1
    if not submission.num_tasks:
        log("Nothing is left to dump, so nothing was submitted.")
    elif not args.dry_run:
        print(f"Submitted job {submission.job_id}, tasks 0-{submission.num_tasks - 1}.")
        log(f"Follow it with: hsdump status --watch {shlex.quote(str(config.output_dir))}")
    elif sys.stdout.isatty():
        print(printable(script, keep="\n\t"), end="")
    else:
        sys.stdout.buffer.write(os.fsencode(script))
    return 0
