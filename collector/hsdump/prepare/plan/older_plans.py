"""Telling whether this release reads the rows of an earlier release's plan otherwise."""

import re
from collections.abc import Iterator, Sequence

from hsdump.common.errors import UsageError
from hsdump.common.terminal import log
from hsdump.prepare.plan.processes import RowReader, scanning
from hsdump.prepare.plan.scanner import Scanner
from hsdump.prepare.rows.sources import Source
from hsdump.store.dump.plan import Plan
from hsdump.store.dump.plan_part import ABSENT, READING, SUPERSEDED, PlannedInput

_FILE_FINGERPRINT = re.compile(r".*/(.*:\d+):\d+", re.DOTALL)  # a path, a size and a time


def as_when_planned(plan: Plan, wanted: PlannedInput) -> PlannedInput:
    """An earlier release's plan also stands for its files once they are copied or touched.

    Read again, a row without an id could be added a second time, under its new mask. The comparison
    notices if a file of the same name and size has other rows after all.
    """
    if not plan.parts or plan.parts[-1].reading == READING:
        return wanted
    then = plan.parts[-1].input.fingerprints
    ours, theirs = (
        [_FILE_FINGERPRINT.sub(r"\1", f) for f in each] for each in (then, wanted.fingerprints)
    )
    return wanted.model_copy(update={"fingerprints": then}) if ours == theirs else wanted


def warn_of_other_reading(plan: Plan, sources: Sequence[Source], scanner: Scanner) -> None:
    """For a plan that covers these sources. An earlier release's costs a pass over them."""
    if all(part.reading == READING for part in plan.parts):
        return
    is_older = plan.parts[-1].reading < READING
    places = _read_otherwise(plan, sources, scanner) if is_older else _unmatched(plan)
    try:
        first, count = next(places, None), 1 + sum(1 for _ in places)
    except UsageError as error:  # as for text, once an unknown form, and a model with no tokenizer
        log(f"warning: {plan.root} keeps its plan, but this release could not make it: {error}")
        return
    if first:
        log(
            f"warning: an earlier release planned {plan.root}, and this one reads {count:,} of its "
            f"rows otherwise, unless they were edited. First at {first}. The dump keeps what was "
            "planned; for the new reading, use another --output-dir"
        )


def _read_otherwise(plan: Plan, sources: Sequence[Source], scanner: Scanner) -> Iterator[str]:
    planned = (h for table in plan.ledger(["token_hash"]) for h in table[0].to_pylist())
    batches = RowReader(sources).batches("Comparing", limit=plan.parts[-1].input.limit)
    with scanning(scanner, batches) as scans:
        for (source, _), results in scans:
            for scanned in results:
                if scanned.outcome.token_hash != next(planned, None):
                    yield f"{sources[source].name} row {scanned.row}"


def _unmatched(plan: Plan) -> Iterator[str]:
    """The earlier release's conversations that no row gives now."""
    count = sum(part.num_conversations for part in plan.parts if part.reading < READING)
    if plan.parts[-1].counts.keys() & {ABSENT, SUPERSEDED}:
        for table in plan.ledger(["file", "row", "status", "index"]):
            for file, row, status, index in zip(*table.to_pydict().values(), strict=True):
                if status in (ABSENT, SUPERSEDED) and index < count:
                    yield f"{file} row {row}"
