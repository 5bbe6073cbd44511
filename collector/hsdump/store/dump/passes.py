"""Finds what a unit still lacks on disk. A run and an export both resume this way."""

from collections.abc import Mapping, Set

from hsdump.store.dump.engine_record import EngineRecord
from hsdump.store.dump.folder import Dump
from hsdump.store.dump.plan import Plan
from hsdump.store.states.conversation import Conversation
from hsdump.store.writer.order import Order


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
