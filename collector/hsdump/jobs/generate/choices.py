"""A multiple-choice item, from its row."""

import string
from dataclasses import dataclass
from typing import Any

from hsdump.jobs.generate.rows import Row
from hsdump.prepare.rows.conversation import Chat, RowError
from hsdump.prepare.rows.fields import check_unicode, fields, unpacked
from hsdump.prepare.rows.options import InputOptions
from hsdump.prepare.rows.rows import parse_row, row_id

LETTERS = string.ascii_uppercase
INSTRUCTION = "Answer with the letter of one option."
_USUAL_COLUMNS = InputOptions(input_file=[])


@dataclass(frozen=True)
class Item:
    id: Any
    chat: Chat
    order: list[int]  # position i, and so letter i, shows options[order[i]]
    chain: str | None
    shows_options: bool


def read_item(row: Row) -> Item:
    data = row.record.load()
    found = fields(data)
    row.id = row_id(data, _USUAL_COLUMNS)
    options = unpacked(found.get("options"))
    if not isinstance(options, list) or not 2 <= len(options) <= len(LETTERS):
        raise RowError("bad_item", f"options must be a list of 2 to {len(LETTERS)} texts")
    if not set(map(type, options)) <= {str, int, float, bool}:
        raise RowError("bad_item", "each of the options must be a text or a number")
    positions = list(range(len(options)))
    order = unpacked(found.get("order", positions))
    if not isinstance(order, list) or set(map(type, order)) != {int} or sorted(order) != positions:
        raise RowError("bad_item", f"order must hold each of 0 to {positions[-1]} once")
    chain = found.get("chain")
    if not isinstance(chain, str | None):
        raise RowError("bad_item", "chain must be a text")
    check_unicode(chain, "the chain")
    shown = [str(options[at]) for at in order]
    chat = _chat(data, found, shown)
    text = "\n".join(message["content"] for message in chat.messages)
    name = found.get("id", row.index if row.id is None else row.id)
    return Item(name, chat, order, chain, all(option in text for option in shown))


def _chat(data: dict[str, Any], found: dict[str, Any], shown: list[str]) -> Chat:
    if "question" in found and not found.get("messages"):
        if not isinstance(found["question"], str):
            raise RowError("bad_item", "question must be a text")
        listed = "\n".join(map("{}. {}".format, LETTERS, shown))
        prompt = f"{found['question']}\n\n{listed}\n\n{INSTRUCTION}"
        data = {"prompt": prompt, "system": found.get("system")}
    try:
        chat = parse_row(data, _USUAL_COLUMNS, need_answer=False, use_ids=False)
    except RowError as error:
        if error.reason == "empty":
            raise RowError("bad_item", "give a question, or a list of messages") from None
        raise
    assert isinstance(chat, Chat)
    if chat.messages[-1]["role"] == "assistant":
        raise RowError("bad_item", "the messages end with an answer; remove that turn")
    return chat
