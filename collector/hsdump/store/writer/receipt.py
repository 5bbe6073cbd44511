"""How an order ended."""

from pydantic import BaseModel

MISSING_ROWS = "missing_rows"  # the reason when the engine had cached tokens that an order needs


class Fault(BaseModel):
    reason: str  # a short code
    detail: str


class Receipt(BaseModel):
    """With neither `error` nor `faults`, every file of the order is committed."""

    error: Fault | None = None  # the order as a whole failed
    faults: dict[int, Fault] = {}  # single conversations did, by their position in the order
    bytes: int = 0
    computed_tokens: int = 0
