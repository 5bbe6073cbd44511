"""The interface between the driver and an engine."""

from collections.abc import Callable
from typing import Protocol

from hsdump.common.errors import EngineDownError
from hsdump.store.dump.engine_record import EngineRecord
from hsdump.store.states.conversation import Conversation
from hsdump.store.writer.order import Order, Receipt

PROBE_TOKENS = list(range(20, 28))  # the prompt whose states are used to fit the final norm
Advance = Callable[[int], None]  # reports progress: the number of tokens just computed


class CrashedOnError(EngineDownError):
    """The engine crashed while it was running only this conversation."""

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
        """Whether the engine needs another order to stay busy."""
        ...

    async def dump(self, order: Order, advance: Advance, isolated: bool) -> Receipt:
        """Write an order, or raise EngineDownError. Cancelling is safe at any point.

        `wants_more` reflects the order before the first await. If `isolated`, the conversations
        run one at a time and share no cache, so that a fault can be traced to one of them.
        """
        ...
