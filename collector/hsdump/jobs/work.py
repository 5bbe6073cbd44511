"""The driver's work: what each unit has left to write, and where its failures are recorded."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial

import numpy as np

from hsdump.prepare.images.planned import PlannedImages
from hsdump.store.dump.engine_record import EngineRecord
from hsdump.store.dump.folder import Dump, Failure, Survey
from hsdump.store.dump.passes import WrittenFiles, next_order
from hsdump.store.dump.plan import plan_identity
from hsdump.store.dump.space import tokens_by_unit
from hsdump.store.states.conversation import Conversation
from hsdump.store.writer.order import Fault, Order


class Work(ABC):
    """Conversations that go to an engine together, such as one unit of a dump.

    `next_order` and `give_up` may block on files. The driver calls them in a thread, one at a time.
    """

    def __init__(self) -> None:
        self.num_failed_attempts = 0  # orders that failed without naming a conversation
        self.failed_before: dict[int, Failure] = {}  # in earlier runs, by conversation index
        self.written = WrittenFiles()

    def crashed_before(self, conversations: Sequence[Conversation]) -> bool:
        """Whether any of the conversations crashed an engine in an earlier run."""
        failures = (self.failed_before.get(c.index) for c in conversations)
        return any(failure and failure.reason == "crash" for failure in failures)

    def work_around(self, fault: Fault) -> bool:
        """Change the next order so that it avoids this fault. Return False if none can."""
        return False

    @abstractmethod
    def next_order(self, engine: EngineRecord) -> Order | None:
        """Return an order for what is not on disk yet, or None if nothing is left to try."""

    @abstractmethod
    def give_up(self, conversation: Conversation, fault: Fault) -> None:
        """Record a failure, and leave that conversation out of this run's further orders."""


class DumpUnit(Work):
    """One unit of a dump's plan."""

    def __init__(self, backlog: "Backlog", number: int, failures: Mapping[int, Failure]) -> None:
        super().__init__()
        self._backlog, self._number = backlog, number
        self.failed_before = dict(failures)
        self._given_up: set[int] = set()

    @cached_property
    def _wanted(self) -> dict[int, Conversation]:
        for index in self.failed_before:  # a Ray actor has no share, so its survey read none
            if not self._backlog.survey.is_read[index]:
                failure = self._backlog.dump.failure(self._number, index)
                self.failed_before[index] = failure or self.failed_before[index]
        conversations = self._backlog.plan.read_unit(self._number)
        return {c.index: c for c in conversations if self._backlog.wanted[c.index]}

    def next_order(self, engine: EngineRecord) -> Order | None:
        plan = self._backlog.plan
        order = next_order(
            self._backlog.dump,
            plan,
            self._number,
            engine,
            self._wanted,
            failed_before=self.failed_before.keys(),
            given_up=self._given_up,
        )
        return order and order.model_copy(update={"gather_images": partial(PlannedImages, plan)})

    def give_up(self, conversation: Conversation, fault: Fault) -> None:
        failure = Failure(self._number, fault.reason, fault.detail)
        self._backlog.dump.record_failure(conversation.index, failure)
        self._given_up.add(conversation.index)


class Backlog:
    """What a dump still lacked when this object was made."""

    def __init__(self, dump: Dump, share: Sequence[int], only: Sequence[int] | None = None) -> None:
        """Only the units in `share` are read. `only` has the indexes that `--limit` leaves."""
        self.identity = plan_identity(dump.root)
        self.dump, self.share, self.only = dump, share, only
        self.survey = self.survey_again()
        self.plan = self.survey.plan
        self.wanted = np.full(self.plan.num_conversations, only is None)
        self.wanted[list(only or [])] = True
        self.wanted &= ~self.plan.removed
        self._tokens_left = tokens_by_unit(self.plan, self.wanted & ~self.survey.dumped)
        self._failures: dict[int, dict[int, Failure]] = defaultdict(dict)
        for index, failure in self.survey.failures.items():
            self._failures[failure.unit][index] = failure

    def survey_again(self) -> Survey:
        survey = self.dump.survey(self.share)
        if self.only is not None:  # the other workers have left the rest out too
            is_asked = np.isin(np.arange(len(survey.dumped)), self.only)
            survey.dumped[~survey.is_read & ~is_asked] = False
        return survey

    def pending(self) -> list[int]:
        """Return the share's units that have work left. Units with earlier failures come last."""
        left = (unit for unit in self.share if self._tokens_left[unit])
        return sorted(left, key=lambda unit: unit in self._failures)

    def conversations(self, units: Sequence[int]) -> np.ndarray:
        """Return a mask over the plan's conversations: true for those that the units lack."""
        return np.isin(self.survey.units, units) & self.wanted & ~self.survey.dumped

    def num_tokens(self, units: Sequence[int]) -> int:
        return int(self._tokens_left[list(units)].sum())

    def as_work(self, units: Iterable[int]) -> Iterator[DumpUnit]:
        return (DumpUnit(self, unit, self._failures.get(unit, {})) for unit in units)
