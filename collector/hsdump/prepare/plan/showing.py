"""Planned conversations for people and for scripts: what `hsdump show` prints."""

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

_FIRST_WINDOW_TOKENS, _MOST_WINDOW_TOKENS = 2**16, 2**25
_CONTEXT_TOKENS = 4
_GREEN, _PLAIN = "\x1b[32m", "\x1b[0m"

Run = tuple[str, bool]  # text, and whether it is trained


@dataclass(frozen=True)
class Placed:
    file: str
    row: int
    conversation: Conversation


def planned_conversations(plan: Plan, only_id: str | None = None) -> Iterator[Placed]:
    """In input order. Units are in another, so each is read once for a window of rows."""
    unit_of = plan.catalog(["unit"])[0].to_numpy()
    for window in _windows(_planned_lines(plan, only_id)):
        indexes = {line["index"] for line in window}
        units = map(plan.read_unit, np.unique(unit_of[list(indexes)]).tolist())
        found = {c.index: c for c in itertools.chain.from_iterable(units) if c.index in indexes}
        yield from (Placed(line["file"], line["row"], found[line["index"]]) for line in window)


def _planned_lines(plan: Plan, only_id: str | None) -> Iterator[dict[str, Any]]:
    for table in plan.ledger(["file", "row", "index", "num_tokens", "conversation_id"]):
        ids = table["conversation_id"]
        wanted = pc.is_valid(ids) if only_id is None else pc.equal(ids, only_id)
        yield from table.filter(wanted).to_pylist()


def _windows(lines: Iterator[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    """They start small, so that the first lines come at once."""
    window, tokens, most = [], 0, _FIRST_WINDOW_TOKENS
    for line in lines:
        window.append(line)
        if (
            tokens := tokens + line["num_tokens"] + 200
        ) >= most:  # a row itself takes about 200 tokens' memory
            yield window
            window, tokens, most = [], 0, min(2 * most, _MOST_WINDOW_TOKENS)
    if window:
        yield window


def decode_runs(conversation: Conversation, model: ModelOptions) -> list[Run]:
    """Without a tokenizer, the text is the token ids."""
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
    ends = (image.tokens.stop for image in conversation.images)
    edges = sorted({0, *(np.flatnonzero(np.diff(mask)) + 1).tolist(), *images, *ends, len(ids)})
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


def render(placed: Placed, runs: list[Run]) -> str:
    """For stdout: trained text is green on a terminal, and in brackets elsewhere."""
    wanted = sys.stdout.isatty() or os.environ.get("FORCE_COLOR")
    colour = wanted and not os.environ.get("NO_COLOR")
    start, end = (_GREEN, _PLAIN) if colour else ("⟦", "⟧")
    conversation = placed.conversation
    heading = printable(f"{conversation.id} ({placed.file} row {placed.row})")
    heading += (
        f": {len(conversation):,} tokens, {start}{conversation.loss_mask.sum():,} trained{end}"
    )
    texts = ((printable(text, keep="\n\t"), trained) for text, trained in runs)
    return heading + "\n" + "".join(start + text + end if on else text for text, on in texts)
