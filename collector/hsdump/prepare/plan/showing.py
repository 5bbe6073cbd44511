"""What `hsdump show` prints: planned conversations as text, with their trained parts marked."""

import itertools
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc

from hsdump.common.errors import UsageError
from hsdump.common.options import ModelOptions
from hsdump.common.terminal import log, printable
from hsdump.prepare.chat.loading import load_tokenizer
from hsdump.store.dump.plan import Plan
from hsdump.store.states.conversation import Conversation

_FIRST_WINDOW_TOKENS, _MAX_WINDOW_TOKENS = 2**16, 2**25
_ROW_OVERHEAD_TOKENS = 200  # a row's Python objects take as much memory as this many tokens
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
    """Yield conversations in input order, reading each unit once per window of ledger lines."""
    unit_of = plan.catalog(["unit"])[0].to_numpy()
    for window in _windows(_planned_lines(plan, only_id)):
        indexes = {line["index"] for line in window}
        units = map(plan.read_unit, np.unique(unit_of[list(indexes)]).tolist())
        found = {c.index: c for c in itertools.chain.from_iterable(units) if c.index in indexes}
        yield from (PlannedRow(line["file"], line["row"], found[line["index"]]) for line in window)


def _planned_lines(plan: Plan, only_id: str | None) -> Iterator[dict[str, Any]]:
    for table in plan.ledger(["file", "row", "index", "num_tokens", "conversation_id"]):
        ids = table["conversation_id"]
        wanted = pc.is_valid(ids) if only_id is None else pc.equal(ids, only_id)
        yield from table.filter(wanted).to_pylist()


def _windows(lines: Iterator[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    """Group ledger lines into windows that start small, so that output begins at once."""
    window, num_tokens, max_tokens = [], 0, _FIRST_WINDOW_TOKENS
    for line in lines:
        window.append(line)
        num_tokens += line["num_tokens"] + _ROW_OVERHEAD_TOKENS
        if num_tokens >= max_tokens:
            yield window
            window, num_tokens, max_tokens = [], 0, min(2 * max_tokens, _MAX_WINDOW_TOKENS)
    if window:
        yield window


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
