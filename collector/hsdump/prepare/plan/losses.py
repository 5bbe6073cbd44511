"""How much of each input is left out, and the error that stops a job which would lose much."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence, Set

from hsdump.common.errors import HsdumpError
from hsdump.common.terminal import printable
from hsdump.prepare.plan import migration
from hsdump.prepare.plan.scanner import Scanned
from hsdump.prepare.rows.conversation import BAD_IMAGE, RowError
from hsdump.prepare.rows.sources import Source
from hsdump.store.dump.notes import LEAVES_OUT, LEFT_OUT, is_accepted, loss_remedy
from hsdump.store.dump.ownership import is_in_use
from hsdump.store.dump.plan import Plan
from hsdump.store.dump.plan_part import Loss, Tally

MAX_LOSS = 0.05  # of an input's rows, and of its tokens


class TooMuchLostError(HsdumpError):
    """The plan is written, but it leaves out much that the user did not ask it to."""


class LossCounter:
    """Counts the ledger's lines by --input-file. A row counts once, however many lines it has."""

    def __init__(
        self, sources: Sequence[Source], asked_for: Collection[str], *, draws: bool
    ) -> None:
        """`asked_for` has the reasons that a flag stands for."""
        self._sources, self._asked_for, self._draws = sources, asked_for, draws
        self._rows: Counter[int] = Counter()
        self._tokens: Counter[int] = Counter()
        # These are by input and reason. A draw lists all rows that it cannot parse, drawn or not.
        self._tallies: dict[tuple[int, str], Tally] = {}
        self._unparsed: Counter[tuple[int, str]] = Counter()
        self._lost_tokens: Counter[tuple[int, str]] = Counter()
        self._last_row: tuple[int, int] | None = None
        self._last_lost: tuple[int, int] | None = None

    def add(self, source: int, scanned: Scanned, error: RowError | None) -> None:
        number, place = self._sources[source].input, (source, scanned.row)
        is_unparsed = self._draws and _cannot_be_parsed(scanned, error)
        self._rows[number] += place != self._last_row and not is_unparsed
        self._tokens[number] += scanned.result.num_tokens or 0
        self._last_row = place
        if error and error.reason not in self._asked_for:
            key, file = (number, error.reason), self._sources[source].name
            if key not in self._tallies:
                self._tallies[key] = Tally(count=0, file=file, row=scanned.row, detail=error.detail)
            self._tallies[key].count += place != self._last_lost
            self._unparsed[key] += is_unparsed
            self._lost_tokens[key] += scanned.result.num_tokens or 0
            self._last_lost = place

    def losses(self, inputs: Sequence[str], rows_read: Mapping[int, int]) -> list[Loss]:
        """`inputs` has the values of --input-file, and `rows_read` each source's number of rows."""
        totals: Counter[int] = Counter()
        for source, count in rows_read.items():
            totals[self._sources[source].input] += count
        return [
            Loss(
                input=printable(inputs[number]),
                reason=reason,
                rows=tally,
                share_of_rows=self._unparsed[number, reason] / totals[number]
                + (tally.count - self._unparsed[number, reason]) / max(self._rows[number], 1),
                share_of_tokens=self._lost_tokens[number, reason] / max(self._tokens[number], 1),
            )
            for (number, reason), tally in self._tallies.items()
        ]


def require_small_losses(plan: Plan, dismissed: Collection[str]) -> None:
    """Raise TooMuchLostError if an input loses too much for reasons that are not dismissed."""
    if migration.keeps_old_defaults(plan):
        return
    # A dump that has begun goes on without the rows that it began without.
    earlier = {p for part in plan.parts for p in part.input.dismissed if is_in_use(plan.root)}
    require_little_lost(plan.parts[-1].losses, dismissed, earlier)


def require_little_lost(
    losses: Sequence[Loss], dismissed: Collection[str], earlier: Set[str] = frozenset()
) -> None:
    """`earlier` has what was dismissed when the job began."""
    by_input: dict[str, list[Loss]] = defaultdict(list)
    for loss in losses:
        accepted = earlier & {LEFT_OUT} if loss.reason in LEAVES_OUT else earlier
        if not is_accepted(loss.reason, [*dismissed, *accepted]):
            by_input[loss.input].append(loss)
    lines = [line for name, losses in by_input.items() for line in _describe(name, losses)]
    if lines:
        heading = f"over {MAX_LOSS:.0%} of an input is left out, so only the plan was written:"
        raise TooMuchLostError("\n".join([heading, *map(printable, lines)]))


def _cannot_be_parsed(scanned: Scanned, error: RowError | None) -> bool:
    is_invalid = error and error.status == "invalid" and scanned.row_hash is None
    return bool(error and is_invalid and error.reason not in ("duplicate_id", BAD_IMAGE))


def _describe(name: str, losses: Sequence[Loss]) -> list[str]:
    """Return no line if the input loses little."""
    shares = {
        "rows": sum(loss.share_of_rows for loss in losses),
        "tokens": sum(loss.share_of_tokens for loss in losses),
    }
    over = [f"{share:.1%} of its {of}" for of, share in shares.items() if share > MAX_LOSS + 1e-9]
    if not over:
        return []
    return [f"  {name} loses {' and '.join(over)}"] + [
        f"    {loss.rows.count:,} for {loss.reason}. First at {loss.rows.file} row "
        f"{loss.rows.row}: {loss.rows.detail}. {loss_remedy(loss.reason)}"
        for loss in sorted(losses, key=lambda loss: -loss.rows.count)
    ]
