"""Resuming plans that an earlier row parser made. No other module compares parser versions.

A dump that version 1 or 2 began keeps the defaults of its day, under which version 3 reads rows as
version 2 did. Version 1 gave some rows other masks. While its input is unchanged, its conversations
keep those, and the user is told which rows differ.
"""

import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path

from hsdump.common.errors import UsageError
from hsdump.common.terminal import log
from hsdump.prepare.plan.batches import RowReader
from hsdump.prepare.plan.processes import scanning
from hsdump.prepare.plan.scanner import KnownRows, Scanner, ScanResult
from hsdump.prepare.rows.conversation import Chat, Parsed
from hsdump.prepare.rows.sources import Source
from hsdump.store.dump.ownership import is_in_use
from hsdump.store.dump.plan import Plan

# Raise it when a release gives some rows other tokens or masks. part.json stores it as `reading`.
ROW_PARSER_VERSION = 3
_CURRENT_MASKS = 2  # the first version with today's masks. No earlier one had draws or --per-turn
_CURRENT_DEFAULTS = 3  # the first that leaves rows out for their notes, and splits chats unasked


def keeps_old_defaults(plan: Plan) -> bool:
    """Whether the dump was begun under an earlier release's defaults."""
    return _has_old_defaults(plan) and is_in_use(plan.root)


def _has_old_defaults(plan: Plan) -> bool:
    return bool(plan.parts) and plan.parts[0].reading < _CURRENT_DEFAULTS


def is_exempt_from_strict(plan: Plan) -> bool:
    """Whether --strict ignores the plan's notes, as the release that made the plan did."""
    return _is_older(plan)


def reasons_to_replan(plan: Plan) -> list[str]:
    """Return a line if the plan was made under an earlier release's defaults."""
    return ["  an earlier release planned it"] if _has_old_defaults(plan) else []


def known_rows(connection: sqlite3.Connection, path: Path, plan: Plan) -> KnownRows:
    """Load the plan's results for a scanner that extends the plan."""
    kind = _OlderKnownRows if _is_older(plan) else KnownRows
    return kind(connection, path, plan)


class _OlderKnownRows(KnownRows):
    """An earlier parser's results. They serve only to notice that the tokenizer has changed."""

    can_reuse = False

    def can_spot_check(self, parsed: Parsed) -> bool:
        return isinstance(parsed, Chat) and parsed.is_plain  # all parsers give these the same ids

    def is_same_tokenizer(self, known: ScanResult, now: ScanResult) -> bool:
        # With some templates, version 1 ends an answer's mask at another token.
        only_mask_differs = (
            now.num_tokens == known.num_tokens and now.num_trained != known.num_trained
        )
        return now.token_hash == known.token_hash or only_mask_differs


def warn_of_changed_rows(plan: Plan, sources: Sequence[Source], scanner: Scanner) -> None:
    """Warn if the current parser disagrees with an older plan, which must cover these sources."""
    if not _is_older(plan):
        return
    places = _compare_with_input(plan, sources, scanner)
    try:
        first = next(places, None)
        count = 1 + sum(1 for _ in places)
    except UsageError as error:  # such as rows that need a tokenizer now, and a model without one
        log(f"warning: {plan.root} keeps its plan, but this release could not make it: {error}")
        return
    if first:
        log(
            f"warning: an earlier release planned {plan.root}, and {count:,} of its rows now give "
            f"other tokens or masks. First at {first}. The dump keeps what was planned while its "
            "input is unchanged; to have those rows redone, `touch` the input"
        )


def _compare_with_input(plan: Plan, sources: Sequence[Source], scanner: Scanner) -> Iterator[str]:
    """Tokenize the input again, and yield the place of each row that differs from the ledger."""
    planned = (h for table in plan.ledger(["token_hash"]) for h in table[0].to_pylist())
    batches = RowReader(sources).batches("Comparing", limit=plan.parts[-1].input.limit)
    with scanning(scanner, batches) as scans:
        for (source, _), results in scans:
            for scanned in results:
                if scanned.result.token_hash != next(planned, None):
                    yield f"{sources[source].name} row {scanned.row}"


def _is_older(plan: Plan) -> bool:
    """Whether a parser with other masks made the plan's current ledger."""
    return bool(plan.parts) and plan.parts[-1].reading < _CURRENT_MASKS
