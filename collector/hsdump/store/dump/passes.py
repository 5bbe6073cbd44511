"""Finds what a unit still lacks on disk. A run and an export both resume this way."""

from collections.abc import Callable, Mapping, Set

from hsdump.common.errors import OutageError
from hsdump.common.outages import exists, list_folder
from hsdump.store.dump.engine_record import EngineRecord
from hsdump.store.dump.folder import Dump
from hsdump.store.dump.plan import Plan
from hsdump.store.states.conversation import Conversation
from hsdump.store.writer.order import Order


class UnseenFileError(OutageError):
    is_routine = True  # when the server runs on another node, whose files take a while to show
    remedy = (
        "The client and the server do not share that folder: mount it at the same path for both, "
        "then run the same command again"
    )


class WrittenFiles:
    """The files of a unit whose receipts said yes. Ordering one again could go on without end."""

    def __init__(self) -> None:
        self._names: set[str] = set()

    def add(self, order: Order) -> None:
        self._names.update(order.files)

    def next_order(self, make: Callable[[], Order | None]) -> Order | None:
        """Return the order of `make`. Raise UnseenFileError if it asks for one of these files."""
        order = make()
        if order and (unseen := self._names.intersection(order.files)):
            list_folder((order.root / min(unseen)).parent)  # this drops a cached "no such file"
            order = make()
        if order and (unseen := self._names.intersection(order.files)):
            path = order.root / min(unseen)
            raise UnseenFileError(f"{path} was reported as written, but is not to be seen here")
        return order


def next_order(
    dump: Dump,
    plan: Plan,
    unit: int,
    engine: EngineRecord,
    wanted: Mapping[int, Conversation],
    *,
    failed_before: Set[int],
    given_up: Set[int],
) -> Order | None:
    """Return an order for the unit's next pass, or None if nothing is left to try.

    Call it again after each order: it also commits a pass whose files are all written, and removes
    the failure records of conversations that are now on disk. Keys and sets hold plan indexes.
    """
    format, settings_hash = dump.format, dump.settings.hash_for_stamps(engine)
    share_prefixes = bool(plan.units.shared_prefixes[unit])
    while True:
        passes = format.passes(unit)  # another worker may have committed one meanwhile
        present = format.dumped(unit, passes, wanted)
        for index in failed_before & present:
            dump.forget_failure(unit, index)
        missing = [c for c in wanted.values() if c.index not in present and c.index not in given_up]
        if not missing:
            return None
        # Earlier failures get a pass of their own, so they cannot hold up the others again.
        batch = [c for c in missing if c.index not in failed_before] or missing
        order = Order.for_pass(
            format, unit, len(passes), batch, engine.norm, share_prefixes, settings_hash
        )
        if order:
            return order
        listed = format.indexes_in(passes)  # a lost file that was written again needs no new pass
        if unlisted := [c for c in batch if c.index not in listed]:
            format.finish_pass(unit, len(passes), unlisted)
            commit = format.commit_path(unit, len(passes))
            if not exists(commit):  # the next round must see it, whichever worker has made it
                raise OutageError(f"{commit} was committed, but is not to be seen here")
