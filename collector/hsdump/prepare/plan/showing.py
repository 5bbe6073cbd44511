"""What `hsdump show` prints: planned conversations as text, with their trained parts marked."""

import itertools
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hsdump.common.errors import UsageError
from hsdump.common.options import ModelOptions
from hsdump.common.terminal import log, printable
from hsdump.prepare.chat.loading import load_tokenizer
from hsdump.store.dump.plan import Plan
from hsdump.store.dump.plan_part import REMOVED
from hsdump.store.states.conversation import Conversation

_CONTEXT_TOKENS = 4
_GREEN, _PLAIN = "\x1b[32m", "\x1b[0m"

TextRun = tuple[str, bool]  # text, and whether it is trained


@dataclass(frozen=True)
class PlannedRow:
    """A planned conversation, and the input row that it came from."""

    file: str
    row: int
    conversation: Conversation


def planned_conversations(plan: Plan, only_id: str | None = None) -> Iterator[PlannedRow]:
    """Yield conversations in input order, without those that were removed from their input."""
    tables = []
    for table in plan.ledger(["file", "row", "index", "conversation_id", "status"]):
        ids = table["conversation_id"]
        wanted = pc.is_valid(ids) if only_id is None else pc.equal(ids, only_id)
        wanted = pc.and_(wanted, pc.not_equal(table["status"], REMOVED))
        tables.append(table.select(["file", "row", "index"]).filter(wanted))
    if tables:
        files, rows, indexes = pa.concat_tables(tables).columns
        conversations = plan.read_in_order(indexes.to_numpy())
        for file, row, conversation in zip(files, rows, conversations, strict=True):
            yield PlannedRow(file.as_py(), row.as_py(), conversation)


def decode_runs(conversation: Conversation, model: ModelOptions) -> list[TextRun]:
    """Decode a conversation into trained and untrained runs. Without a tokenizer, show its ids."""
    try:
        tokenizer = load_tokenizer(model)
    except UsageError as error:
        log(f"Showing token ids: {error}")
        tokenizer = None

    def decode(ids: list[int]) -> str:
        if tokenizer is None:
            return "".join(f" {token}" for token in ids)
        return tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    ids, mask = conversation.input_ids.tolist(), conversation.loss_mask
    images = {image.start: image for image in conversation.images}
    image_ends = (image.tokens.stop for image in conversation.images)
    mask_changes = (np.flatnonzero(np.diff(mask)) + 1).tolist()
    edges = sorted({0, *mask_changes, *images, *image_ends, len(ids)})
    runs = []
    for start, end in itertools.pairwise(edges):
        if image := images.get(start):
            runs.append((f"[image {image.hash[:8]}: {image.count:,} tokens]", False))
            continue
        # Decoded alone, a run would lose its first space with SentencePiece.
        context = ids[max(start - _CONTEXT_TOKENS, 0) : start]
        before, both = decode(context), decode(context + ids[start:end])
        text = both[len(before) :] if both.startswith(before) else decode(ids[start:end])
        runs.append((text, bool(mask[start])))
    by_mask = itertools.groupby(runs, key=lambda run: run[1])
    return [("".join(text for text, _ in same), trained) for trained, same in by_mask]


def render(placed: PlannedRow, runs: list[TextRun]) -> str:
    """Format a conversation for stdout. Trained text is green on a terminal, else in brackets."""
    shows_colour = sys.stdout.isatty() or os.environ.get("FORCE_COLOR")
    colour = shows_colour and not os.environ.get("NO_COLOR")
    start, end = (_GREEN, _PLAIN) if colour else ("⟦", "⟧")
    conversation = placed.conversation
    heading = printable(f"{conversation.id} ({placed.file} row {placed.row})")
    heading += (
        f": {len(conversation):,} tokens, {start}{conversation.loss_mask.sum():,} trained{end}"
    )
    texts = ((printable(text, keep="\n\t"), trained) for text, trained in runs)
    return heading + "\n" + "".join(start + text + end if on else text for text, on in texts)
