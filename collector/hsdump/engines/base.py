"""What the driver asks of an engine."""

from collections.abc import Callable
from typing import Protocol

from hsdump.errors import EngineDownError
from hsdump.store.engine_record import EngineRecord
from hsdump.store.order import Order
from hsdump.store.receipt import Receipt

Advance = Callable[[int], None]  # told the tokens of each conversation that has been computed


class CrashedOnError(EngineDownError):
    """The engine went down while it had this one conversation and nothing else."""

    def __init__(self, message: str, slot: int) -> None:
        super().__init__(message)
        self.slot = slot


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

    async def dump(self, order: Order, advance: Advance, careful: bool) -> Receipt:
        """Write an order, or raise EngineDownError. Cancelling is safe at any point.

        `careful` runs one conversation at a time and shares no cache, to find what went wrong.
        """
        ...
