"""What a row becomes: a chat, given tokens, or an error that costs only that row."""

from dataclasses import dataclass
from typing import Any

import numpy as np

_SKIPPED = frozenset({"too_short", "too_long", "no_assistant"})


class RowError(Exception):
    """A row cannot be used. `reason` is a code; `detail` says what is wrong and what to do."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail

    @property
    def status(self) -> str:
        """`skipped` for a sound row that the settings leave out, else `invalid`."""
        return "skipped" if self.reason in _SKIPPED else "invalid"

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}"


@dataclass(frozen=True)
class Chat:
    """OpenAI-style turns. `content` is always a string, and no value is null.

    Reasoning is under `reasoning_content`. A call's `arguments` are an object, unless they were
    given as a string that holds no JSON object. An answer with `weight` 0 is not to be trained.
    """

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None


@dataclass(frozen=True)
class Tokens:
    """A row that came tokenized."""

    input_ids: np.ndarray  # int32 [T]
    loss_mask: np.ndarray | None  # uint8 [T]; None where the row has no mask


def is_answer(message: dict[str, Any]) -> bool:
    """Whether this is an assistant turn with text or a tool call."""
    return message["role"] == "assistant" and bool(
        message["content"].strip() or message.get("tool_calls")
    )


def unsupported(detail: str) -> RowError:
    return RowError("unsupported_content", detail)
