"""A unit as the driver sees it: what is left to write, and where its outcome is recorded."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from hsdump.capture.order import Order
from hsdump.capture.receipt import Fault
from hsdump.dump.folder import Dump, Failure
from hsdump.dump.plan import Plan
from hsdump.states.conversation import Conversation
from hsdump.states.norm import FinalNorm


class Work(ABC):
    """The methods block on files. The driver calls them from a thread, one at a time."""

    def __init__(self) -> None:
        self.setbacks = 0  # attempts that were lost as a whole
        self.failed_before: dict[int, Failure] = {}  # in an earlier run, by index

    def has_crashed(self, order: Order) -> bool:
        """Whether one of the order's conversations has killed an engine in an earlier run."""
        failures = (self.failed_before.get(c.index) for c in order.conversations)
        return any(failure and failure.reason == "crash" for failure in failures)

    @abstractmethod
    def next_order(self, norm: FinalNorm | None) -> Order | None:
        """What to write next, going by the disk. None once all is committed or given up."""

    @abstractmethod
    def give_up(self, conversation: Conversation, fault: Fault) -> None:
        """Record a failure, and leave that conversation out of this run's further orders."""


class DumpUnit(Work):
    def __init__(
        self, dump: Dump, plan: Plan, number: int, failures: Mapping[int, Failure]
    ) -> None:
        super().__init__()
        self._dump, self._plan, self._number = dump, plan, number
        self.failed_before = dict(failures)
        self._given_up: set[int] = set()
        self._conversations: list[Conversation] | None = None

    def next_order(self, norm: FinalNorm | None) -> Order | None:
        dump, unit = self._dump, self._number
        if self._conversations is None:
            self._conversations = self._plan.read_unit(unit)
        while True:
            passes = dump.format.passes(
                unit
            )  # another worker may have committed one since we looked
            present = dump.format.indexes_in(passes)
            for index in self.failed_before.keys() & present:
                dump.forget_failure(unit, index)
            settled = present | self._given_up
            missing = [c for c in self._conversations if c.index not in settled]
            if not missing:
                return None
            # Earlier failures get a pass of their own, so they cannot hold up the others again.
            batch = [c for c in missing if c.index not in self.failed_before] or missing
            share = bool(self._plan.units.shared_prefixes[unit])
            if order := Order.for_pass(dump.format, unit, len(passes), batch, norm, share):
                return order
            dump.format.finish_pass(unit, len(passes), batch)

    def give_up(self, conversation: Conversation, fault: Fault) -> None:
        failure = Failure(self._number, fault.reason, fault.detail)
        self._dump.record_failure(conversation.index, failure)
        self._given_up.add(conversation.index)


class Backlog:
    """A dump's plan beside one survey of its folder: what was left to do at that moment."""

    def __init__(self, dump: Dump) -> None:
        self.dump, self.survey = dump, dump.survey()
        self.plan = dump.plan()
        self._failures: dict[int, dict[int, Failure]] = defaultdict(dict)
        for index, failure in self.survey.failures.items():
            self._failures[failure.unit][index] = failure

    def pending(self, units: Iterable[int]) -> list[int]:
        """Those that are not complete, untried ones first."""
        left = (unit for unit in units if not self.survey.is_complete(unit))
        return sorted(left, key=self._failures.__contains__)

    def num_tokens(self, units: Sequence[int]) -> int:
        return int(self.plan.units.num_tokens[list(units)].sum())

    def as_work(self, units: Iterable[int]) -> Iterator[DumpUnit]:
        return (DumpUnit(self.dump, self.plan, u, self._failures.get(u, {})) for u in units)
