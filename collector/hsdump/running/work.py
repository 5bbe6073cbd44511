"""A unit as the driver sees it: what is left to write, and where its outcome is recorded."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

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
        self.careful = False  # run alone, one conversation at a time, to find a culprit
        self.suspects: set[int] = set()  # conversations that an engine has died on
        self.failed_before: set[int] = set()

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
        self.failed_before = set(failures)
        self.suspects = {index for index, f in failures.items() if f.reason == "crash"}
        self._given_up: set[int] = set()
        self._conversations: list[Conversation] | None = None

    def next_order(self, norm: FinalNorm | None) -> Order | None:
        dump, unit = self._dump, self._number
        if self._conversations is None:
            self._conversations = self._plan.read_unit(unit)
        while True:
            passes = dump.passes(unit)  # another worker may have committed one since we looked
            present = dump.indexes_in(passes)
            for index in self.failed_before & present:
                dump.forget_failure(unit, index)
            settled = present | self._given_up
            missing = [c for c in self._conversations if c.index not in settled]
            if not missing:
                return None
            # Earlier failures get a pass of their own, so they cannot hold up the others again.
            batch = [c for c in missing if c.index not in self.failed_before]
            if not batch:
                batch, self.careful = missing, self.careful or bool(self.suspects)
            share = bool(self._plan.units.shared_prefixes[unit])
            if order := dump.order(unit, len(passes), batch, norm, share):
                return order
            dump.finish_pass(unit, len(passes), batch)

    def give_up(self, conversation: Conversation, fault: Fault) -> None:
        failure = Failure(self._number, fault.reason, fault.detail)
        self._dump.record_failure(conversation.index, failure)
        self._given_up.add(conversation.index)
