"""Where an input row belongs: its openings, and the column that names the row which it answers.

`generate` writes that column, as in `"hsdump": {"id": "17", "source": "chat.jsonl", "group": ...}`.
Its `group` is the answered row's openings in hex, so the replies get the group that the row gets.
"""

import itertools
import re
from typing import Any

import numpy as np
import xxhash

from hsdump.prepare.rows.conversation import IMAGE_MARK, Chat, Parsed, Text, Tokens, unsupported
from hsdump.prepare.rows.fields import check_unicode, unpacked
from hsdump.prepare.rows.ids import content_hash
from hsdump.store.dump.openings import prefix_hashes, token_openings
from hsdump.store.dump.origins import Origin

COLUMN = "hsdump"

_OPENINGS = re.compile(r"[0-9a-f]{16}(-[0-9a-f]{16})*")
_GENERATED_BY_0_1 = frozenset({"source_id", "sample", "finish_reasons"})


def origin_column(
    data: dict[str, Any], parsed: Chat | Tokens, row_id: str | None, source: str
) -> dict[str, Any]:
    """Return the column for every row that is generated from this input row.

    A row that was generated itself passes its own origin on.
    """
    own = read_origin(data, parsed, is_split=True)
    return as_column(own._replace(source=own.source or source, source_id=own.source_id or row_id))


def as_column(origin: Origin) -> dict[str, Any]:
    group = origin.turn_openings.hex("-", 8)
    return {COLUMN: {"id": origin.source_id, "source": origin.source, "group": group}}


def read_origin(data: dict[str, Any], parsed: Parsed, *, is_split: bool) -> Origin:
    """Return the origin of a row's conversations. Raises RowError if its column is damaged.

    `is_split` says that the row gives several. A row of tokens then lends them all its openings.
    """
    given = unpacked(data.get(COLUMN))
    if isinstance(given, dict):
        return _from_column(given)
    if data.keys() >= _GENERATED_BY_0_1 and not isinstance(parsed, Text):
        return _generated_by_0_1(data, parsed)
    if isinstance(parsed, Tokens) and is_split:
        mask = np.zeros(1) if parsed.loss_mask is None else parsed.loss_mask
        return Origin(turn_openings=token_openings(parsed.input_ids, mask))
    return Origin(turn_openings=turn_openings(parsed) if isinstance(parsed, Chat) else b"")


def turn_openings(chat: Chat) -> bytes:
    """Hash the first user turn, then the prompt of each answer, then the whole chat.

    Only the last hash covers the answers, so that other samples of a chat have the same openings.
    """
    images = iter(chat.images)
    prompt = xxhash.xxh3_64(content_hash(chat.tools) if chat.tools else b"")
    answers = xxhash.xxh3_64()
    found: list[bytes] = []
    for is_answer, turns in itertools.groupby(chat.messages, lambda m: m["role"] == "assistant"):
        for turn in turns:
            shown = itertools.islice(images, turn["content"].count(IMAGE_MARK))
            text = _hashable(turn["content"], *(image.hash for image in shown))
            (answers if is_answer else prompt).update(text)
            if turn["role"] == "user" and not found:
                found.append(xxhash.xxh3_64_digest(text, seed=1))
        if found and not is_answer:
            found.append(prompt.digest())
    prompt.update(answers.digest())
    return b"".join([*found, prompt.digest()])


def _hashable(text: str, *image_hashes: str) -> bytes:
    return "\0".join([text.strip(), *image_hashes, ""]).encode(errors="surrogatepass")


def _from_column(given: dict[str, Any]) -> Origin:
    source, source_id, group = (given.get(name) for name in ("source", "id", "group"))
    are_texts = all(isinstance(value, str | None) for value in (source, source_id))
    if not (are_texts and isinstance(group, str) and _OPENINGS.fullmatch(group)):
        raise unsupported(f"the column {COLUMN!r} is not as hsdump wrote it; restore or remove it")
    check_unicode(given, f"the column {COLUMN!r}")
    return Origin(source, source_id, bytes.fromhex(group.replace("-", "")))


def _generated_by_0_1(data: dict[str, Any], parsed: Chat | Tokens) -> Origin:
    """Go by the row's first prompt or, if that is common, by the id of the row that it answers."""
    source_id, turns = str(data["source_id"]), unpacked(data.get("messages"))
    check_unicode(source_id, "source_id")
    if isinstance(parsed, Chat):
        first = turn_openings(parsed)[:8]
    elif question := _first_question(turns):
        first = xxhash.xxh3_64_digest(_hashable(question), seed=1)
    else:
        num_untrained = 0 if parsed.loss_mask is None else int(parsed.loss_mask.argmax())
        first = prefix_hashes(parsed.input_ids[: max(num_untrained, 1)])[-1:].tobytes()
    return Origin(None, source_id, first + xxhash.xxh3_64_digest(first + source_id.encode()))


def _first_question(turns: Any) -> str | None:
    for turn in turns if isinstance(turns, list) else ():
        if isinstance(turn, dict) and turn.get("role") == "user":
            return str(turn.get("content"))
    return None
