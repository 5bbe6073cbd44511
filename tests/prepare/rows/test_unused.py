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


ALPACA = {"instruction": "Add them.", "input": "1 and 2", "output": "It is 3."}
NOTED = {
    "unused_context": [
        (PAIR | {"input": "7"}, "input"),
        (PAIR | {"Context": "Tides"}, "context"),
        (PAIR | {"documents": [{"title": "Tides", "text": PROSE}]}, "documents"),
        (PAIR | {"answer_choices": ["Sun", "Moon"]}, "answer_choices"),
        (PAIR | {"tool_output": "celsius=23"}, "tool_output"),
        (PAIR | {"text": f"Because. {PROSE}"}, "text"),
        (PAIR | {"a_name_nobody_knows_of": PROSE}, "a_name_nobody_knows_of"),
        (PAIR | {"背景": "潮水在中午的时候转向。"}, "背景"),
        (PAIR | {"source": PROSE * 8}, "source"),
        (CHAT | {"history": [["Hi", "Hello"]]}, "history"),
        (CHAT | {"metadata": {"passage": "Tides"}}, "metadata.passage"),
        ({"messages": [SYSTEM, ASK, ANSWER], "system": "Be long."}, "system"),
        ({"messages": [ASK | {"context": "Tides"}, ANSWER]}, "turn.context"),
        (answering(tool_calls=[{"name": "f", "port": 7}]), "turn.tool_calls.port"),
        (ALPACA | {"context": "Tides"}, "context"),
    ],
    "marked_untrained": [
        *((PAIR | {name: False}, name) for name in ("label", "kto_tag", "train", "is_trainable")),
        *((CHAT | {name: 0}, name) for name in ("weight", "loss_weight", "sample_weight")),
        *((CHAT | {name: True}, name) for name in ("skip", "exclude_from_training", "rejected")),
        (PAIR | {"label": "False"}, "label"),
        (PAIR | {"do_not_train": "yes"}, "do_not_train"),
        (CHAT | {"meta": {"skip": True}}, "meta.skip"),
        (TOKENS | {"label": False}, "label"),
        ({"text": "Once.", "weight": 0}, "weight"),
    ],
    "unclear_mark": [
        (PAIR | {"label": "0"}, "label"),
        (PAIR | {"label": "bad"}, "label"),
        (PAIR | {"labels": [True, False]}, "labels"),
        (CHAT | {"loss_mask": [0, 1]}, "loss_mask"),
        (CHAT | {"train_on": "last"}, "train_on"),
        (CHAT | {"mask": "Assistant"}, "mask"),
        (answering(channel="analysis"), "turn.channel"),
        (answering(loss="sometimes"), "turn.loss"),
        (answering(mask=1), "turn.mask"),
        (answering(label=0), "turn.label"),
        (answering(content=[{"text": "Hm.", "skip": True}]), "turn.content.skip"),
        (
            answering(content=[{"type": "thinking", "text": "Hm.", "train": False}]),
            "turn.content.train",
        ),
        (TOKENS | {"labels": [-100, -100, 7]}, "labels"),
        (TOKENS | {"completion_mask": [0, 0, 1]}, "completion_mask"),
    ],
    "packed_sequences": [
        (TOKENS | {"attention_mask": [1, 0, 1]}, "attention_mask"),
        (TOKENS | {"position_ids": [0, 1, 0]}, "position_ids"),
    ],
    "shifted_labels": [
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "labels"),
        ({"input_ids": [5, 6, 7], "labels": [-1, 6, 7]}, "labels"),
    ],
    "unused": [
        (PAIR | {"completion": "So."}, "completion"),
        (PAIR | {"label": "geography"}, "label"),
        (PAIR | {"toxicity_label": 0}, "toxicity_label"),
        (PAIR | {"sampling": {"skip_special_tokens": True}}, "sampling.skip_special_tokens"),
        (PAIR | {"train_on_inputs": True}, "train_on_inputs"),
        (PAIR | {"feedback": PROSE}, "feedback"),
        (ALPACA | {"text": "## Task\nAdd them.\n## Input\n1 and 2\n## Reply\nIt is 3."}, "text"),
        (CHAT | {"turn": 7}, "turn"),
        (CHAT | {"num_tool_calls": "0"}, "num_tool_calls"),
        (CHAT | {"user": "u-17"}, "user"),
        (CHAT | {"channel": "web"}, "channel"),
        (CHAT | {"response": "Another."}, "response"),
        (CHAT | {"metadata": {"reasoning": "Hm.", "score": 3}}, "metadata.reasoning"),
        (CHAT | {"meta": json.dumps({"steps": [{"thought": "Hm."}]})}, "meta.steps.thought"),
        ({"messages": [ASK | {"train": True}, ANSWER]}, "turn.train"),
        ({"messages": [ASK | {"reasoning": "Hm."}, ANSWER]}, "turn.reasoning"),
        (answering(refusal="No."), "turn.refusal"),
        (answering(reasoning="Hm.", thinking="Ah."), "turn.thinking"),
        ({"text": "Once.", "prompt_text": "Twice."}, "prompt_text"),
    ],
}


@pytest.mark.parametrize(
    ("row", "note"), [(row, f"{kind}:{path}") for kind in NOTED for row, path in NOTED[kind]]
)
def test_what_could_matter_is_named_and_judged(row, note):
    assert parsed(row).notes == (note,)


@pytest.mark.parametrize("mark", [{"label": False}, {"Skip": "true"}, {"use_for_training": 0}])
def test_a_mark_on_a_turn_keeps_only_that_turn_out_of_the_mask(mark):
    row = {"messages": [ASK, ANSWER | mark, ASK, ANSWER]}
    assert parsed(row) == parsed({"messages": [ASK, ANSWER | {"weight": 0}, ASK, ANSWER]})
    assert parsed(row).notes == ()
    taken_back = parse_row(row, InputOptions(input_file="unused"), dismissed=["turn.*"])
    assert taken_back.messages == [ASK, ANSWER] * 2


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
        CHAT | {"conversations": [{"from": "human", "value": "Why?"}], "mask": "User"},
        CHAT | {"skip": False, "do_not_train": 0, "weight": 0.5, "label": 2, "label_id": 0},
        answering(label=True, channel="final", recipient="all"),
        TOKENS | CHAT | {"labels": [-100, 6, 7], "position_ids": [0, 1, 2], "finished": False},
    ],
)
def test_plain_metadata_and_repeats_make_no_noise(row):
    assert parsed(row).notes == ()


def test_a_named_answer_replaces_the_last_one_which_is_reported():
    chat = parsed(CHAT | {"better": "So."}, response_column="better")
    assert chat.messages == [ASK, ANSWER | {"content": "So."}]
    assert chat.notes == ("unused:messages.last_answer",)


def test_a_column_that_a_flag_replaces_is_no_context():
    row = PAIR | {"in_french": "Pourquoi ?", "instruction": "Be brief."}
    notes = parsed(row, prompt_column="in_french").notes
    assert notes == ("unused_context:instruction", "unused:prompt")
    masks = TOKENS | {"own_mask": [0, 0, 1]}
    assert parsed(masks, loss_mask_column="own_mask").notes == ()


def test_a_row_without_an_answer_names_the_column_that_may_hold_it():
    with pytest.raises(RowError, match=r"--response-column.*'chosen'"):
        parsed({"prompt": "Why?", "chosen": "So."})
