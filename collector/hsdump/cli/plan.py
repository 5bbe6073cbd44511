import argparse
import json

from hsdump.cli.flags import add_flags, read_flags
from hsdump.common.terminal import log
from hsdump.jobs.config import RunConfig, SubmitConfig


def configure(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, RunConfig)
    parser.add_argument("--json", action="store_true", help="Print the report as one object.")


def execute(args: argparse.Namespace) -> int:
    from hsdump.jobs.api import plan
    from hsdump.prepare.plan.report import describe_plan, plan_as_json

    config = read_flags(args, SubmitConfig).run_config  # so that submit's config file serves too
    report = plan(config)
    print(json.dumps(plan_as_json(report)) if args.json else describe_plan(report))
    status = report.status
    if status.rows == status.skipped + status.invalid:
        log("error: no row could be planned" + ("" if status.rows else ": the input has no rows"))
        return 1
    if config.strict and status.invalid:
        log(f"error: --strict, and {status.invalid:,} invalid; `hsdump status --rows` lists them")
        return 1
    return 0
