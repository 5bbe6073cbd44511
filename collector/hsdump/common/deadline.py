"""`--deadline`: the time after which a job starts nothing new."""

import datetime
import math
import re
import time
from typing import Annotated, Any

from pydantic import BeforeValidator

from hsdump.common.options import Options

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = re.compile(r"(\d+(?:\.\d+)?)\s*([smhd])\s*")
_EARLIEST = 1e9  # September 2001: a smaller number is a duration that lacks its unit
_FORMS = "expected a duration (90m, 1h30m), an ISO time (2030-01-31T18:00) or a Unix time"


def _unix_time(value: Any) -> float:
    if isinstance(value, datetime.timedelta):
        return time.time() + value.total_seconds()
    text = str(value).strip()
    if re.fullmatch(f"(?:{_PART.pattern})+", text):
        return time.time() + sum(float(n) * _UNIT_SECONDS[unit] for n, unit in _PART.findall(text))
    try:
        seconds = float(text)
    except ValueError:
        try:
            seconds = datetime.datetime.fromisoformat(text).timestamp()
        except (ValueError, OverflowError):
            raise ValueError(_FORMS) from None
    if not _EARLIEST <= seconds < math.inf:
        raise ValueError(_FORMS)
    return seconds


class DeadlineOptions(Options):
    help_group = "Stopping and restarts"

    deadline: Annotated[float, BeforeValidator(_unix_time)] | None = None
    """Start nothing new after this: a duration (90m), an ISO time or a Unix time."""

    @property
    def past_deadline(self) -> bool:
        return self.deadline is not None and time.time() >= self.deadline
