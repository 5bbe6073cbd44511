"""`hsdump info`."""

import argparse
import json
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dump", type=Path, help="The dump's folder.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")


def execute(args: argparse.Namespace) -> int:
    from hsdump.dump.folder import Dump
    from hsdump.exporting.card import describe

    description = describe(Dump(args.dump))
    print(json.dumps(description.as_json()) if args.json else description.as_text())
    return 0
