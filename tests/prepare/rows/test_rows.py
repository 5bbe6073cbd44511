import json
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hsdump.prepare.rows.conversation import Chat, RowError, Tokens
from hsdump.prepare.rows.options import InputOptions
from hsdump.prepare.rows.rows import parse_row, row_id

ASK = {"role": "user", "content": "Why?"}
ANSWER = {"role": "assistant", "content": "Because."}
SYSTEM = {"role": "system", "content": "Be brief."}
FUNCTION = {"name": "tide", "parameters": {"type": "object"}}
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Cork"}}}


def options(**flags):
    return InputOptions(input_file="unused", **flags)


def refusal(row, **flags):
    with pytest.raises(RowError) as caught:
        parse_row(row, options(**flags))
    return pickle.loads(pickle.dumps(caught.value))


@pytest.mark.parametrize(
    "row",
    [
        {
            "Messages": [
                {"Role": "USER", "CONTENT": "Why?"},
                {"FROM": " Bard ", "Value": "Because."},
            ]
        },
        {"messages": [], "conversation": [ASK | {"language": "en"}, ANSWER | {"name": None}]},
        {"messages": json.dumps([ASK, ANSWER])},
        {"messages": [json.dumps(ASK), json.dumps(ANSWER)]},
        {"conversations": {"from": ["human", "gpt"], "value": ["Why?", "Because."]}},
        {"messages": float("nan"), "prompt": "Why?", "response": "Because.", "system": ""},
        {"prompt": [ASK], "completion": [ANSWER]},
        {"prompt": "unused", "messages": [ASK, ANSWER], "input_ids": None},
        {"instruction": "Why?", "input": None, "output": "Because."},
        {"instruction": "", "input": "Why?", "output": "Because."},
        {"prompt": [{"type": "text", "text": "Why?", "image_url": None}], "response": "Because."},
    ],
)
def test_shapes(row):
    assert parse_row(row, options()) == Chat([ASK, ANSWER])


def test_no_column_of_a_known_shape_is_lost():
    row = {
        "system": "Be brief.",
        "history": [["Why?", "Because."]],
        "instruction": "Add these.",
        "context": "2 and 2",
        "response": 4,
    }
    last = [{"role": "user", "content": "Add these.\n\n2 and 2"}, ANSWER | {"content": "4"}]
    assert parse_row(row, options()).messages == [SYSTEM, ASK, ANSWER, *last]


def test_flags_name_other_columns():
    row = {"Q": "Why?", "A": "Because.", "S": "Be brief.", "key": 7, "id": 1, "messages": [ANSWER]}
    flags = options(prompt_column="Q", response_column="a", system_column="S", id_column="key")
    assert (row_id(row, flags), parse_row(row, flags)) == ("7", Chat([SYSTEM, ASK, ANSWER]))
    row = {"chosen": [ASK, ANSWER], "apis": [FUNCTION], "prompt": "x", "response": "y"}
    chat = parse_row(row, options(messages_column="chosen", tools_column="apis"))
    assert chat == Chat([ASK, ANSWER], [{"type": "function", "function": FUNCTION}])
    assert parse_row(row, options(messages_column="other")).messages[0]["content"] == "x"
    flags = options(input_ids_column="ids", loss_mask_column="mask")
    tokens = parse_row({"ids": [[5, 6]], "mask": [False, True]}, flags)
    assert (tokens.input_ids.tolist(), tokens.loss_mask.tolist()) == ([5, 6], [0, 1])


@pytest.mark.parametrize(
    "flags",
    [
        {"prompt_column": "q", "response_column": "a"},
        {"messages_column": "chat", "system_column": "s", "tools_column": "apis"},
        {"input_ids_column": "ids", "loss_mask_column": "own", "id_column": "key"},
        {"text_column": "body"},
    ],
)
def test_a_row_without_a_flags_column_is_read_by_its_own_form(flags):
    nulls = dict.fromkeys(flags.values())  # as in a table that holds several forms
    for more in ({}, nulls):
        row = {"id": 7, "prompt": "Why?", "output": "Because.", "system": "Be brief."} | more
        assert parse_row(row, options(**flags)) == Chat([SYSTEM, ASK, ANSWER])
        assert row_id(row, options(**flags)) == "7"
        tokens = parse_row({"input_ids": [5, 6], "labels": [-100, 6]} | more, options(**flags))
        assert tokens.loss_mask.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        ({"turns": ["One?", "Two?"]}, {}),
        ({"Turns": '["One?", "Two?"]'}, {}),
        ({"prompt": ["One?", "Two?"]}, {}),
        ({"asks": ["One?", "Two?"]}, {"prompt_column": "asks"}),
    ],
)
def test_a_list_of_questions_is_a_turn_each(row, flags):
    def texts(row, **how):
        return [
            (m["role"][0], m["content"]) for m in parse_row(row, options(**flags), **how).messages
        ]

    assert texts(row, need_answer=False) == [("u", "One?"), ("a", ""), ("u", "Two?"), ("a", "")]
    answered = row | {"response": ["1.", "2."]}
    assert texts(answered) == [("u", "One?"), ("a", "1."), ("u", "Two?"), ("a", "2.")]
    assert refusal(row, **flags).reason == "no_assistant"
    assert "1 answer(s) for 2" in refusal(row | {"response": "2."}, **flags).detail


def test_several_answers_to_one_question_are_not_joined():
    assert "2 answer(s) for 1" in refusal({"prompt": "Why?", "response": ["So.", "Thus."]}).detail


def test_given_ids_win_unless_the_messages_are_asked_for():
    row = {"messages": [ASK], "input_ids": [1, 2], "loss_mask": [0, 1]}
    assert isinstance(parse_row(row, options()), Tokens)
    assert parse_row(row, options(), use_ids=False, need_answer=False) == Chat([ASK])


@pytest.mark.parametrize(
    "calls",
    [
        {"tool_calls": [CALL]},
        {"tool_calls": json.dumps([CALL])},
        {"tool_calls": [{"name": "tide", "arguments": '{"port": "Cork"}'}]},
        {"function_call": {"name": "tide", "arguments": '{"port": "Cork"}'}},
    ],
)
def test_tool_calls(calls):
    row = {"messages": [ASK, {"role": "assistant", "content": None} | calls]}
    chat = parse_row(row | {"tools": json.dumps([FUNCTION])}, options())
    assert chat.messages[1] == {"role": "assistant", "content": "", "tool_calls": [CALL]}
    assert chat.tools == [{"type": "function", "function": FUNCTION}]


@pytest.mark.parametrize(
    ("content", "text"),
    [({"high": "é"}, '{"high": "é"}'), ([1], "[1]"), ([{"type": "text", "text": "low"}], "low")],
)
def test_a_tools_result(content, text):
    chat = parse_row({"messages": [ANSWER, {"role": "tool", "content": content}]}, options())
    assert chat.messages[1]["content"] == text


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning(key):
    chat = parse_row({"messages": [ASK, ANSWER | {key: "Hm."}]}, options())
    assert chat.messages[1] == ANSWER | {"reasoning_content": "Hm."}


@pytest.mark.parametrize(
    ("turn", "reason", "named"),
    [
        (ASK | {"content": [{"type": "input_audio"}]}, "unsupported_content", "input_audio"),
        (ASK | {"content": [{"image": "a.png"}]}, "unsupported_content", "image"),
        (ASK | {"images": ["a.png"]}, "unsupported_content", "images"),
        (ASK | {"content": {"result": 1}}, "unsupported_content", "result"),
        ({"role": "user", "parts": ["Why?"]}, "unsupported_content", "parts"),
        (ANSWER | {"tool_calls": [{"arguments": {}}]}, "unsupported_content", "function name"),
        (ANSWER | {"reasoning": "\udce9"}, "unsupported_content", "UTF-8"),
        (ASK | {"role": "narrator"}, "unknown_role", "narrator"),
        ("Why?", "unknown_role", "no role"),
    ],
)
def test_a_refusal_names_its_cause(turn, reason, named):
    error = refusal({"messages": [ANSWER, turn]})
    assert (error.status, error.reason) == ("invalid", reason)
    assert named in error.detail and "turn 1" in error.detail


def test_an_answer_that_is_json_stays_text():
    for text in (
        '[{"role": "admin", "text": "x"}]',
        '[{"role": "user"}]',
        "None",
        '[{"a":' * 99 + "1" + "}]" * 99,
    ):
        chat = parse_row({"prompt": "Why?", "response": text}, options())
        assert chat.messages == [ASK, ANSWER | {"content": text}]


def test_the_pieces_of_one_answer_are_joined():
    call = {"role": "tool_call", "content": json.dumps(CALL["function"])}
    thought = {"role": "assistant_analysis", "content": "Hm."}
    chat = parse_row({"messages": [ASK, thought, call, call, call | {"loss": 0}]}, options())
    calling = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    joined = calling | {"reasoning_content": "Hm.", "tool_calls": [CALL, CALL]}
    assert chat.messages == [ASK, joined, calling | {"weight": 0}]
    both = {"role": "tool_call", "content": "Because.", "tool_calls": [CALL]}
    assert parse_row({"messages": [both]}, options()).messages == [ANSWER | {"tool_calls": [CALL]}]


def test_only_the_nulls_of_a_tables_filler_are_dropped():
    schema = {"properties": {"port": {"type": "null"}, "other": None}}
    call = {"name": "tide", "arguments": {"port": None, "other": None, "new": None}}
    row = {"messages": [ASK, ANSWER | {"tool_calls": [call]}]}
    chat = parse_row(row | {"tools": [{"name": "tide", "input_schema": schema}]}, options())
    assert chat.messages[1]["tool_calls"][0]["function"]["arguments"] == {"port": None, "new": None}
    assert chat.tools[0]["function"]["parameters"] == {"properties": {"port": {"type": "null"}}}


def test_a_prompt_to_be_answered_takes_no_answer_from_a_column():
    row = {"messages": [ASK], "output": "B"}
    assert parse_row(row, options(), need_answer=False) == Chat([ASK])


def test_an_image_column_is_refused():
    assert "'image'" in refusal({"image": "a.png", "messages": [ASK, ANSWER]}).detail


@pytest.mark.parametrize("ids", [[1, -1], [1, 2.5], [1, "2"], [1, None], [1, 2**31], [1, 2**70], 7])
def test_ids_that_are_not_token_ids(ids):
    assert refusal({"input_ids": ids, "loss_mask": [0, 1]}).reason == "unsupported_content"


def test_labels_are_not_a_mask():
    assert refusal({"input_ids": [1, 2], "loss_mask": [-100, 2]}).reason == "unsupported_content"


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"ID": 17.0}, "17"),
        ({"uuid": float("nan"), "id": 2**70}, str(2**70)),
        ({"conversation_id": "", "id": "x"}, ""),
        ({"id": ["a", 1]}, '["a", 1]'),
        ({"id": "half \ud83d"}, "half \\ud83d"),
    ],
)
def test_ids(row, expected):
    assert row_id(row, options()) == expected


KEYS = st.sampled_from(
    [
        *("messages", "prompt", "response", "instruction", "input", "history", "system", "tools"),
        *("input_ids", "loss_mask", "id", "role", "content", "type", "text", "tool_calls"),
        *("function", "name", "arguments", "parameters", "reasoning", "weight"),
        *("value", "human", "labels", "attention_mask", "position_ids", "metadata", "train"),
        *("train_detail", "begin_offset", "properties", "items", "chat_template_kwargs"),
    ]
)
WORDS = st.sampled_from(
    [
        *("user", "assistant", "", "text", "[1]", "{}", "\ud83d", "null", "{'a': (1,)}"),
        *("tool", "tool_call", "tool_result", "thinking", "assistant_final", "environment"),
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)
OBJECTS = st.dictionaries(KEYS, VALUES, max_size=4)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(OBJECTS, OBJECTS)
def test_any_json_is_a_conversation_or_a_row_error(row, turn):
    for data in (row, row | {"messages": [ASK, ANSWER | turn]}):
        (row_id(data, options()) or "").encode()
        try:
            parsed = parse_row(data, options())
        except RowError as error:
            assert error.detail.encode()
            continue
        if isinstance(parsed, Chat):
            assert all(isinstance(message["content"], str) for message in parsed.messages)
            json.dumps([parsed.messages, parsed.tools], ensure_ascii=False).encode()


@pytest.mark.parametrize("prompt", [{}, {"prompt": None}, {"prompt": []}, {"prompt": float("nan")}])
def test_a_row_without_its_prompt_is_told_to_fill_it_in(prompt):
    error = refusal({"ID": 0, **prompt, "response": "Because."})
    assert error.reason == "empty"
    assert "only the columns ['ID', 'response'] have a value; fill in the row" in str(error)
