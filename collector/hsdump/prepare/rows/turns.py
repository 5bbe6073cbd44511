"""Converting the many ways to write turns to the messages of a `Chat`."""

import reprlib
from collections.abc import Collection, Container
from itertools import zip_longest
from typing import Any

from hsdump.prepare.rows.content import Content, Leftovers
from hsdump.prepare.rows.conversation import IMAGE_MARK, Message, RowError, is_answer, unsupported
from hsdump.prepare.rows.fields import Fields, check_unicode, unpacked
from hsdump.prepare.rows.image_fields import add_to_turn, take_images
from hsdump.prepare.rows.tools import read_calls
from hsdump.prepare.rows.train_flags import take_ranges, take_turn_marks
from hsdump.prepare.rows.unused import is_metadata
from hsdump.store.dump.notes import UNUSED, field_note

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "observation", "tool_response", "function", "ipython"), "tool"),
}
# Roles whose turns are pieces of one answer, with the field of the answer that each one fills.
_PIECES = {
    "assistant_analysis": "reasoning_content",
    "assistant_final": "content",
    "function_call": "tool_calls",
    "tool_call": "tool_calls",
}
_EFFORT, _ENVIRONMENT = "assistant_reasoning_effort", "environment"
_KNOWN_ROLES = {*_ROLES, *_PIECES, _EFFORT, _ENVIRONMENT}
_TEXT_KEYS = ("content", "value", "text")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_CALL_KEYS = ("tool_calls", "function_call")
_STANDARD_KEYS = {"role", "from", "weight", "untrained", *_TEXT_KEYS, *_REASONING_KEYS, *_CALL_KEYS}
_EXCHANGE = {
    "system": ("system",),
    "user": ("human", "user", "input"),
    "assistant": ("assistant", "output"),
}


def are_turns(value: Any) -> bool:
    """Whether a parsed text is surely a list of turns, and not an answer that is JSON."""
    turns = map(Fields, value) if isinstance(value, list) and value else [Fields({})]
    return all(
        _role_name(turn) in _KNOWN_ROLES and turn.found.keys() & {*_TEXT_KEYS, *_CALL_KEYS}
        for turn in turns
    )


def _role_name(turn: Fields) -> str | None:
    given = turn.take(None, "role", "from")
    return None if given is None else str(given).strip().lower()


class TurnReader:
    """Reads one row's turns, and collects the settings and leftover fields among them."""

    def __init__(
        self, native: Container[str], takes_images: bool, dismissed: Collection[str]
    ) -> None:
        """Start a row. `native` has the field and role names that the chat template reads."""
        self._native, self.takes_images = native, takes_images
        self._dismissed = dismissed
        self.leftovers = Leftovers()
        self.settings: dict[str, Any] = {}  # for the template

    def turns(self, value: Any) -> list[Message]:
        value = unpacked(value)
        if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
            # `datasets` once stored a list of structs as a struct of lists.
            value = [dict(zip(value, turn, strict=True)) for turn in zip_longest(*value.values())]
        if not isinstance(value, list):
            raise RowError("empty", f"the turns are {reprlib.repr(value)}; give them as a list")
        messages: list[Message] = []
        for index, turn in enumerate(value):
            self._add(messages, turn, f"turn {index}")
        return messages

    def turn_of(self, role: str, content: Any) -> list[Message]:
        """Read `content` as a turn of this role. Tool results in it become turns before that."""
        messages: list[Message] = []
        self._add(messages, {"role": role, "content": content}, f"the {role} text")
        return messages

    def _add(self, messages: list[Message], given: Any, where: str) -> None:
        if type(given) is dict and len(given) == 2:  # a fast path for the usual turn
            name = given.get("role", given.get("from"))
            text = given.get("content", given.get("value"))
            if type(text) is str and type(name) is str and name in _ROLES:
                check_unicode(text, where)
                messages.append({"role": _ROLES[name], "content": text})
                return
        turn = Fields(given)
        name = _role_name(turn)
        if name is None:
            messages += self._exchange(turn, where)
        elif name == _EFFORT:
            self.settings["reasoning_effort"] = turn.take(None, *_TEXT_KEYS)
        elif name in _PIECES:
            self._add_piece(messages, turn, _PIECES[name], where)
        elif name in _ROLES:
            messages += self._turn(turn, _ROLES[name], where)
        elif name == _ENVIRONMENT:
            *results, last = self._turn(turn, "tool", where)
            if name in self._native:
                last["role"] = name
            messages += [*results, last]
        else:
            raise _unknown_role(where, f"the role {reprlib.repr(name)}")
        turn.refuse_media(where)
        self.leftovers.add("turn", turn)

    def _exchange(self, turn: Fields, where: str) -> list[Message]:
        """Read an item without a role, which holds a user's text and its answer."""
        texts = {role: turn.take(None, *keys) for role, keys in _EXCHANGE.items()}
        if texts["user"] is None and texts["assistant"] is None:
            raise _unknown_role(where, "no role")
        if not texts["system"]:
            del texts["system"]
        messages = [
            m for r, text in texts.items() if text is not None for m in self.turn_of(r, text)
        ]
        if take_turn_marks(turn, self._dismissed) is False and messages[-1]["role"] == "assistant":
            messages[-1]["weight"] = 0
        return messages

    def _add_piece(self, messages: list[Message], turn: Fields, key: str, where: str) -> None:
        """Merge a piece into the answer before it, if it continues that and has the same weight."""
        text_key = turn.name_of(None, *_TEXT_KEYS)
        if text_key and key not in turn.found:
            turn.rename(text_key, key)
        (piece,) = self._turn(turn, "assistant", where)
        last: Message = messages[-1] if messages else {"role": None}
        if last["role"] == "assistant" and last.get("weight") == piece.get("weight"):
            if key == "tool_calls" and not piece["content"] and "reasoning_content" not in piece:
                calls = last.get(key, []) + piece.get(key, [])
                messages[-1] = piece | last | ({key: calls} if calls else {})
                return
            if key == "content" and not is_answer(last | {"reasoning_content": ""}):
                chains = [m["reasoning_content"] for m in (last, piece) if "reasoning_content" in m]
                joined = {"reasoning_content": "\n".join(chains)} if chains else {}
                messages[-1] = last | piece | joined
                return
        messages.append(piece)

    def _turn(self, turn: Fields, role: str, where: str) -> list[Message]:
        given = turn.take(None, *_TEXT_KEYS)
        content = Content(
            "" if given is None else given, role, where, self.leftovers, self.takes_images
        )
        message = {"role": role} | content.as_fields
        images = take_images(turn, where, self.takes_images)
        if images:
            add_to_turn(message, images)
        for key in ("name", "tool_call_id"):
            value = turn.take(key)
            if value not in (None, ""):
                message[key] = str(value)
        before = set(turn.left)
        is_trained = take_turn_marks(turn, self._dismissed)
        if role == "assistant":
            message |= self._answer(turn, content, is_trained is not False, where)
        elif is_trained:  # only answers are trained, so these flags have no effect
            flags = sorted(before - turn.left.keys())
            self.leftovers.notes += [field_note(UNUSED, f"turn.{key}") for key in flags]
        for key, value in list(turn.left.items()):
            # A list or an object on an answer may hold what the model did not write.
            fits = role != "assistant" or not isinstance(value, list | dict)
            if fits and key in self._native and key not in _STANDARD_KEYS and not is_metadata(key):
                message[key] = turn.take(key)
        if given is None and not images and not is_answer(message):
            unknown_keys = [
                key for key in sorted(turn.left) if turn.left[key] and key not in _STANDARD_KEYS
            ]
            if unknown_keys:
                raise unsupported(
                    f"{where} has {unknown_keys[0]!r} but no 'content'; put its text there"
                )
        has_only_results = content.results and not message["content"]
        messages = content.results if has_only_results else [*content.results, message]
        check_unicode(messages, where)
        return messages

    def _answer(self, turn: Fields, content: Content, is_trained: bool, where: str) -> Message:
        """Return an answer's fields beside its text: reasoning, calls and training flags."""
        extras: Message = {}
        given = turn.take(None, *_REASONING_KEYS) or ""
        reasoning = Content(given, "system", where, self.leftovers, self.takes_images).text
        if self.takes_images and IMAGE_MARK in reasoning:
            raise unsupported(f"{where} has an image in its reasoning; move it to the content")
        distinct = dict.fromkeys(text for text in (reasoning, *content.reasoning) if text.strip())
        if distinct:
            extras["reasoning_content"] = "\n".join(distinct)
        calls = read_calls(turn.take(None, *_CALL_KEYS), where, self.leftovers.notes)
        calls += [call for call in content.calls if call not in calls]
        if calls:
            extras["tool_calls"] = calls
        text = content.text
        untrained = sorted(content.untrained + take_ranges(turn, len(text), where))
        if not is_trained or (untrained and not extras and _covers_all_text(untrained, text)):
            extras["weight"] = 0
        elif untrained:
            extras["untrained"] = untrained
        return extras


def _covers_all_text(ranges: list[list[int]], text: str) -> bool:
    """Whether these sorted ranges leave only white space of the text."""
    done = 0
    for start, end in ranges:
        if text[done:start].strip():
            return False
        done = max(done, end)
    return not text[done:].strip()


def _unknown_role(where: str, what: str) -> RowError:
    return RowError("unknown_role", f"{where} has {what}; use system, user, assistant or tool")
