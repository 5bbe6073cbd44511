"""`hsdump show`."""

import argparse
import itertools
import json
import os
from pathlib import Path

from hsdump.common.errors import HsdumpError, UsageError
from hsdump.common.options import ModelOptions


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dump", type=Path, help="The dump's folder.")
    parser.add_argument("id", nargs="?", help="A conversation's id. Default: the first.")
    parser.add_argument(
        "--json", action="store_true", help="Print ids and masks: of all, unless one is named."
    )
    parser.add_argument("--model", help="Where the tokenizer is. Default: the dump's model.")
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="Let the tokenizer run its own code."
    )


def execute(args: argparse.Namespace) -> int:
    from hsdump.prepare.plan.showing import decode_runs, planned_conversations, render
    from hsdump.store.dump.ownership import refuse_view
    from hsdump.store.dump.plan import Plan
    from hsdump.store.dump.settings import DumpSettings

    refuse_view(args.dump)
    settings = DumpSettings.of(args.dump)
    wanted = args.id and args.id.encode(errors="backslashreplace").decode()
    found = planned_conversations(Plan(args.dump), wanted)
    first = next(found, None)
    if first is None and wanted is not None:
        raise UsageError(
            f"{args.dump} has no conversation {wanted!r}: `hsdump status --rows` lists the ids"
        )
    if args.json:
        for placed in itertools.chain([first] if first else [], found):
            conversation = placed.conversation
            line = {"id": conversation.id, "file": placed.file, "row": placed.row}
            ids, mask = conversation.input_ids.tolist(), conversation.loss_mask.tolist()
            images = {"images": list(map(vars, conversation.images))} if conversation.images else {}
            print(json.dumps(line | {"input_ids": ids, "loss_mask": mask} | images))
        return 0
    if first is None:
        raise HsdumpError(f"{args.dump} has no planned conversation: `hsdump status` says why")
    from_hub = not args.model and not os.path.isabs(settings.model)
    model = ModelOptions(
        model=args.model or settings.model,
        revision=settings.revision if from_hub else None,
        trust_remote_code=args.trust_remote_code,
    )
    print(render(first, decode_runs(first.conversation, model)))
    return 0
