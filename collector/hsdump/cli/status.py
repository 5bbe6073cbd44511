import argparse
import json
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dump", type=Path, help="The dump's folder.")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="Print the counts as one object.")
    output.add_argument("--rows", action="store_true", help="Print a JSON line per input row.")


def execute(args: argparse.Namespace) -> int:
    from hsdump.status import STATUSES, describe, row_statuses, status

    if args.rows:
        for line in row_statuses(args.dump):
            print(json.dumps(line))
    elif args.json:
        counts = vars(status(args.dump))
        print(json.dumps({name: counts[name] for name in ("rows", *STATUSES, "tokens", "bytes")}))
    else:
        print(describe(status(args.dump)))
    return 0
