"""`hsdump status`."""

import argparse
import contextlib
import json
import math
import threading
from pathlib import Path

from hsdump.common.errors import UsageError
from hsdump.common.options import flag
from hsdump.common.outages import Patience
from hsdump.jobs.options import MetricsOptions


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dump", type=Path, help="The dump's folder.")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="Print the counts as one object.")
    output.add_argument("--rows", action="store_true", help="Print a JSON line per input row.")
    output.add_argument(
        "--removed",
        action="store_true",
        help="Print a JSON line per row that has left its input, with the files of its states.",
    )
    output.add_argument(
        "--watch", action="store_true", help="Follow the job: workers' rates and the time left."
    )
    for name, field in MetricsOptions.model_fields.items():
        parser.add_argument(
            flag(name), default=field.default, metavar="VALUE", help=field.description
        )


def execute(args: argparse.Namespace) -> int:
    from hsdump.store.dump.status import describe, removed_rows, row_statuses, status

    if args.watch or args.metrics_port:
        _follow(args)
    elif args.rows or args.removed:
        for line in (row_statuses if args.rows else removed_rows)(args.dump):
            print(json.dumps(line))
    elif args.json:
        print(json.dumps(status(args.dump).counts()))
    else:
        print(describe(status(args.dump)))
    return 0


def _follow(args: argparse.Namespace) -> None:
    from hsdump.jobs.watching import Monitor, serving_job_metrics, watch

    if args.json or args.rows or args.removed:
        raise UsageError("--metrics-port keeps running, so it takes no --json, --rows or --removed")
    options = MetricsOptions(metrics_port=args.metrics_port, metrics_host=args.metrics_host)
    monitor = Monitor(args.dump)
    Patience(math.inf).call(monitor.snapshot)  # refuses a folder that is no dump
    with contextlib.suppress(KeyboardInterrupt), serving_job_metrics(monitor, options):
        if args.watch:
            watch(monitor)
        if options.metrics_port:
            threading.Event().wait()
