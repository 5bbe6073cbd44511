"""What a row is parsed into: a chat, plain text or given tokens, or else a RowError."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hsdump.store.dump.notes import LEAVES_OUT

Message = dict[str, Any]

ImageSource = str | bytes  # a path, a URL or base64; or the file's bytes
# Stands for an image in a turn's content. Python counts these characters as white space, so
# `strip` finds a turn's text without them.
IMAGE_MARK = "\x1c\x1f\x1d\x1e"
RESULT_ROLES = (
    "tool",
    "environment",
)  # of a tool's result; the second needs a template that has it
BAD_IMAGE = "bad_image"
_SKIPPED = frozenset({"too_short", "too_long", "no_assistant", "duplicate", *LEAVES_OUT})
_COMMON_KEYS = frozenset(
    {"role", "content", "name", "tool_call_id", "reasoning_content", "tool_calls"}
    | {"weight", "untrained"}
)
_BARE_WORD = re.compile(r"[\w.-]*")


class RowError(Exception):
    """A row cannot be used. `reason` is a code; `detail` says what is wrong and what to do."""

    def __init__(self, reason: str, detail: str, num_tokens: int | None = None) -> None:
        super().__init__(reason, detail)
        self.num_tokens = num_tokens  # at least, where the row was tokenized
        self.reason = reason
        self.detail = detail

    @property
    def status(self) -> str:
        """The ledger status: `skipped` for a valid row that is left out, else `invalid`."""
        return "skipped" if self.reason in _SKIPPED else "invalid"

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}"


@dataclass(frozen=True)
class _Parsed:
    # On the row's fields that are not used: see store/dump/notes.py.
    notes: tuple[str, ...] = field(default=(), compare=False, kw_only=True)


@dataclass(frozen=True)
class LoadedImage:
    """An image that has been read and decoded."""

    hash: str
    num_bytes: int
    size: tuple[int, int]  # width and height, upright
    path: str | None  # None if the row holds it, or names a URL


@dataclass(frozen=True)
class Chat(_Parsed):
    """A conversation as OpenAI-style messages. `content` is always a string, and no value is null.

    Reasoning is under `reasoning_content`. A call's `arguments` are an object, unless they were
    given as a string that holds no object. An answer with `weight` 0 is not trained, nor are the
    character ranges under `untrained`. Any other key is "native": one that this template reads.
    """

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # the row's own template kwargs
    image_sources: tuple[ImageSource, ...] = ()  # one for each IMAGE_MARK, as the row gives it
    images: tuple[LoadedImage, ...] = ()  # the same, once they are loaded
    is_one_turn: bool = False  # only its last turn is trained, as the model saw and wrote that
    text: str | None = field(default=None, compare=False)  # its render, if that is known already

    def up_to(self, turn: int) -> "Chat":
        """Return the chat that ends with this turn, and trains only that."""
        messages = self.messages[: turn + 1]
        num_images = sum(m["content"].count(IMAGE_MARK) for m in messages) if self.images else 0
        images = self.images[:num_images]
        return replace(self, messages=messages, images=images, is_one_turn=True, text=None)

    @property
    def has_tools(self) -> bool:
        """Whether the chat defines or calls any tool."""
        return bool(self.tools) or any("tool_calls" in message for message in self.messages)

    @property
    def is_plain(self) -> bool:
        """Whether the chat has only roles and texts: no tools, results, reasoning or flags."""
        return not self.tools and all(
            len(message) == 2 and message["role"] != "tool" and "think>" not in message["content"]
            for message in self.messages
        )


@dataclass(frozen=True)
class Text(_Parsed):
    """A row of plain text, which is tokenized without a template."""

    text: str


@dataclass(frozen=True)
class Tokens(_Parsed):
    """A row that came tokenized."""

    input_ids: np.ndarray  # int32 [T]
    loss_mask: np.ndarray | None  # uint8 [T]; None where the row has no mask
    image_sources: tuple[ImageSource, ...] = ()  # one for each placeholder token, as in a Chat
    images: tuple[LoadedImage, ...] = ()


Parsed = Chat | Text | Tokens


def native_keys(message: Message) -> list[str]:
    """Return the keys of a turn that only certain templates read."""
    return [key for key in message if key not in _COMMON_KEYS]


def native_texts(message: Message) -> list[str]:
    """Return the native keys that hold text to print. A single word is taken for a switch."""
    texts = (key for key in native_keys(message) if isinstance(message[key], str))
    return [key for key in texts if not _BARE_WORD.fullmatch(message[key].strip())]


def is_answer(message: Message) -> bool:
    """Whether this is an assistant turn that holds anything."""
    return message["role"] == "assistant" and bool(
        message["content"].strip()
        or message.get("tool_calls")
        or message.get("reasoning_content")
        or native_texts(message)
    )


def trained_turns(messages: list[Message]) -> list[int]:
    """Return the positions of the answers that are to be trained."""
    return [turn for turn, m in enumerate(messages) if is_answer(m) and m.get("weight") != 0]


def unsupported(detail: str) -> RowError:
    return RowError("unsupported_content", detail)


def bad_image(detail: str) -> RowError:
    return RowError(BAD_IMAGE, detail)
