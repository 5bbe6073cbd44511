"""`hsdump info`."""

import argparse
import json
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dump", type=Path, help="A dump or a view.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")


def execute(args: argparse.Namespace) -> int:
    from hsdump.store.dump.ownership import is_view
    from hsdump.store.dump.view import members_of
    from hsdump.training.description import describe, describe_view

    members = members_of(root := args.dump)
    description = describe_view(root, members) if is_view(root) else describe(members[0].dump)
    print(json.dumps(description.as_json()) if args.json else description.as_text())
    return 0
