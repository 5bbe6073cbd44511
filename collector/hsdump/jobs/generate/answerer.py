"""What `generate`, `batch` and `readout` each tell the stage that runs them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

from hsdump.common.options import ModelOptions, given_values
from hsdump.jobs.generate.config import JobOptions
from hsdump.jobs.generate.endpoint import Endpoint
from hsdump.jobs.generate.rows import Row, RowAnswer, read_rows
from hsdump.prepare.rows.sources import Source
from hsdump.store.replies.records import ReplyPlan, ReplyRecord


class Answerer(ABC):
    """Says which rows a command takes, and how one of them is answered."""

    bar_style: ClassVar[dict[str, Any]] = {"unit": "row", "disable": None}
    keeps_progress_log = True
    is_ordered = False  # the output is in input order
    requests_per_row = 1
    may_share_gpus = False  # see `stock_servers`

    def __init__(self, config: JobOptions, served: str, record: ReplyRecord | None) -> None:
        """`served` names the weights that answer, and `record` is that of a job that has begun."""
        self.options, self.served = config, served
        self.model = ModelOptions.pick(given_values(config) | {"model": config.model or served})

    @abstractmethod
    def record(self) -> ReplyRecord:
        """Return `command` and all else that decides the output, apart from the model's weights."""

    @abstractmethod
    async def answer(self, row: Row, endpoint: Endpoint) -> RowAnswer:
        """Answer one row. A RowError, RefusedError or WrongReplyError fails only this row."""

    def choice(self) -> dict[str, Any]:
        """Return the settings that decide which rows are taken. A rerun may change them."""
        return {}

    def rows(self, sources: Sequence[Source], plan: ReplyPlan, scratch: Path) -> Iterator[Row]:
        """Yield the rows to plan, in input order, and note in `plan` what is known of them."""
        return read_rows(sources)

    def server_flags(self, plan: ReplyPlan) -> list[str]:
        """Return vLLM's flags that the plan's rows need."""
        return []

    def prepare(self) -> None:  # noqa: B027
        """Load what `answer` needs. This runs before the servers start, so errors show at once."""

    async def check(self, endpoint: Endpoint) -> None:  # noqa: B027
        """Refuse a started server that does not fit."""
