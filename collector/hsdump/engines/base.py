"""What the driver asks of an engine."""

from collections.abc import Callable
from typing import Protocol

from hsdump.common.errors import EngineDownError
from hsdump.store.dump.engine_record import EngineRecord
from hsdump.store.states.conversation import Conversation
from hsdump.store.writer.order import Order, Receipt

PROBE_TOKENS = list(range(20, 28))  # a prompt on which an engine shows its final norm
Advance = Callable[[int], None]  # told the tokens of each conversation that has been computed


class CrashedOnError(EngineDownError):
    """The engine went down while it had this one conversation and nothing else."""

    def __init__(self, message: str, conversation: Conversation) -> None:
        super().__init__(message)
        self.conversation = conversation


class Engine(Protocol):
    @property
    def name(self) -> str: ...

    async def start(self) -> EngineRecord:
        """Get ready, and raise UsageError if this engine would not make the wanted states."""
        ...

    async def restart(self) -> EngineRecord: ...

    def wants_more(self) -> bool:
        """Whether another order would help to keep it busy."""
        ...

    async def dump(self, order: Order, advance: Advance, isolated: bool) -> Receipt:
        """Write an order, or raise EngineDownError. Cancelling is safe at any point.

        The order counts in `wants_more` before the first wait. If `isolated`, its conversations
        run one at a time and share no cache, to find out what went wrong.
        """
        ...
