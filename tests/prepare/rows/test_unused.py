"""What a row holds beside its conversation is reported if it could matter, and only then."""

import json

import pytest

from hsdump.prepare.rows.conversation import RowError
from hsdump.prepare.rows.options import InputOptions
from hsdump.prepare.rows.rows import parse_row

ASK = {"role": "user", "content": "Why?"}
ANSWER = {"role": "assistant", "content": "Because."}
SYSTEM = {"role": "system", "content": "Be brief."}
PAIR, CHAT = {"prompt": "Why?", "response": "Because."}, {"messages": [ASK, ANSWER]}
TOKENS = {"input_ids": [5, 6, 7], "loss_mask": [0, 1, 1]}
PROSE = "The tide turns at noon."


def parsed(row, **flags):
    return parse_row(row, InputOptions(input_file="unused", **flags))


def answering(**fields):
    return {"messages": [ASK, ANSWER | fields]}


@pytest.mark.parametrize(
    ("row", "path"),
    [
        (PAIR | {"input": "7"}, "input"),
        (PAIR | {"Context": "Tides"}, "context"),
        (PAIR | {"completion": "So."}, "completion"),
        (PAIR | {"label": False}, "label"),
        (PAIR | {"label": "0"}, "label"),
        (PAIR | {"train_on_inputs": True}, "train_on_inputs"),
        (PAIR | {"a_name_nobody_knows_of": PROSE}, "a_name_nobody_knows_of"),
        (PAIR | {"背景": "潮水在中午的时候转向。"}, "背景"),
        (PAIR | {"source": PROSE * 8}, "source"),
        (CHAT | {"loss_mask": [0, 1]}, "loss_mask"),
        (CHAT | {"loss_mask": [1, 1]}, "loss_mask"),
        (answering(channel="analysis"), "turn.channel"),
        (CHAT | {"response": "Another."}, "response"),
        (CHAT | {"history": [["Hi", "Hello"]]}, "history"),
        (CHAT | {"metadata": {"reasoning": "Hm.", "score": 3}}, "metadata.reasoning"),
        (CHAT | {"meta": json.dumps({"steps": [{"thought": "Hm."}]})}, "meta.steps.thought"),
        ({"messages": [SYSTEM, ASK, ANSWER], "system": "Be long."}, "system"),
        ({"messages": [ASK | {"train": True}, ANSWER]}, "turn.train"),
        ({"messages": [ASK | {"reasoning": "Hm."}, ANSWER]}, "turn.reasoning"),
        (answering(refusal="No."), "turn.refusal"),
        (answering(loss="sometimes"), "turn.loss"),
        (answering(mask=1), "turn.mask"),
        (answering(reasoning="Hm.", thinking="Ah."), "turn.thinking"),
        (answering(tool_calls=[{"name": "f", "port": 7}]), "turn.tool_calls.port"),
        (
            answering(content=[{"type": "thinking", "text": "Hm.", "train": False}]),
            "turn.content.train",
        ),
        ({"instruction": "Add.", "input": "1", "context": "2", "output": "3"}, "context"),
        ({"text": "Once.", "prompt_text": "Twice."}, "prompt_text"),
        (TOKENS | {"labels": [-100, -100, 7]}, "labels"),
        (TOKENS | {"completion_mask": [0, 0, 1]}, "completion_mask"),
        (TOKENS | {"attention_mask": [1, 0, 1]}, "attention_mask"),
        (TOKENS | {"position_ids": [0, 1, 0]}, "position_ids"),
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "labels"),
    ],
)
def test_what_could_matter_is_named(row, path):
    assert parsed(row).unused == (path,)


@pytest.mark.parametrize(
    "row",
    [
        PAIR | {"license": "Creative Commons Attribution 4.0 International", "score": 0},
        PAIR | {"url": "https://example.org/a b", "title": PROSE, "category": "open qa"},
        PAIR | {"prompt_id": "p-7", "input_tokens": 12, "created_at": "2 May 2024 at noon"},
        PAIR | {"label": True, "input": "", "context": None, "tools": "null", "history": []},
        CHAT | {"prompt": "Why?", "chosen": [ASK, ANSWER], "rejected": [ASK, SYSTEM]},
        CHAT | {"metadata": {"topic": "sea", "lang": "en", "flags": {"toxic": False}}},
        {"messages": [SYSTEM, ASK | {"weight": 0}, ANSWER], "system": "Be brief."},
        answering(weight=1, refusal=None, id="m1", reasoning="Hm.", thinking="Hm."),
        TOKENS | CHAT | {"labels": [-100, 6, 7], "position_ids": [0, 1, 2], "finished": False},
    ],
)
def test_plain_metadata_and_repeats_make_no_noise(row):
    assert parsed(row).unused == ()


def test_a_named_answer_replaces_the_last_one_which_is_reported():
    chat = parsed(CHAT | {"better": "So."}, response_column="better")
    assert chat.messages == [ASK, ANSWER | {"content": "So."}]
    assert chat.unused == ("messages.last_answer",)


def test_a_row_without_an_answer_names_the_column_that_may_hold_it():
    with pytest.raises(RowError, match=r"--response-column.*'chosen'"):
        parsed({"prompt": "Why?", "chosen": "So."})
