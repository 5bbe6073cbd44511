"""`hsdump verify`."""

import argparse
from collections.abc import Iterator

from hsdump.cli.flags import add_flags, read_flags
from hsdump.common.terminal import format_bytes, printable
from hsdump.dataset.verify.options import VerifyOptions
from hsdump.dataset.verify.result import VerifyResult
from hsdump.store.states.layout import slot_label


def configure(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, VerifyOptions, positional="folder")


def execute(args: argparse.Namespace) -> int:
    options = read_flags(args, VerifyOptions)
    from hsdump.dataset.verify.verifier import verify

    result = verify(**options.model_dump())
    for line in _report(result, options):
        print(printable(line))
    return 0 if result.ok else 1


def _report(result: VerifyResult, options: VerifyOptions) -> Iterator[str]:
    if not options.sample_only:
        size = format_bytes(result.num_bytes)
        yield f"Checked {result.num_conversations:,} conversations, {size}."
    if result.cosines:
        yield f"Recomputed {result.num_compared:,} with Transformers. Mean cosine, and the lowest:"
        for slot, cosine in result.cosines.items():
            line = f"  {slot_label(slot):<31} {cosine:.6f}  {result.worst_cosines[slot]:.6f}"
            rounding = result.rounding_cosines.get(slot)
            yield line + (f"  (16-bit arithmetic alone gives {rounding:.6f})" if rounding else "")
    if result.teacher_loss is not None:
        yield (
            f"Through the LM head, {result.teacher_tokens:,} last states predict the next token "
            f"{result.teacher_accuracy:.0%} of the time, at a loss of {result.teacher_loss:.2f}."
        )
    for fault in result.faults:
        yield f"fault: {fault}"
    if result.set_aside:
        folders = ", ".join(dict.fromkeys(str(path.parent) for path in result.set_aside))
        yield (
            f"Set {len(result.set_aside):,} files aside in {folders}. "
            "The command that made the dump now redoes what they held."
        )
    elif result.repairable and not options.repair:
        yield "With --repair, the damaged files are set aside and the next run redoes them."
    count = len(result.faults)
    yield f"{count:,} fault{'s' * (count > 1)}." if count else "No faults."
