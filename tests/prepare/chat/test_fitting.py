"""Nothing is printed twice, and all that a template prints for a trained turn is trained."""

import functools

import pytest

from support.masks import (
    TRL_TEMPLATES,
    decode,
    encode_row,
    make_encoder,
    save_byte_tokenizer,
    trained,
)
from support.twin_chats import ASK, LAST, TOOLS, call, result, turn

BLOCK = "<think>\nHm.\n</think>\n\n"
CALLING = turn("assistant", "", tool_calls=[call(1, "Cork")])


def simple(answer):
    return (
        "{% for m in messages %}<|{{ m.role }}|>{% if m.role == 'assistant' %}" + answer + "</s>"
        "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
        "{{ '<|assistant|>' if add_generation_prompt }}"
    )


@pytest.fixture(scope="module")
def encoder_for(tmp_path_factory):
    model = save_byte_tokenizer(tmp_path_factory.mktemp("model"))

    @functools.cache
    def make(template):
        path = TRL_TEMPLATES / f"{template}.jinja"
        if "{" in template:
            (path := tmp_path_factory.mktemp("template") / "own.jinja").write_text(template)
        return make_encoder(model, chat_template=path)

    return make


@pytest.fixture
def encode(encoder_for):
    def encode(template, *messages, **columns):
        encoder = encoder_for(template)
        encoded = encode_row(encoder, {"messages": list(messages)} | columns)
        text = decode(encoder.tokenizer, encoded.input_ids)
        return text, trained(encoder, encoded), encoded.notes

    return encode


@pytest.mark.parametrize(
    "template",
    [
        "qwen3",
        simple("<think>{{ m.reasoning_content }}</think>{{ m.content }}"),
    ],
    ids=["parses tags", "prints its own"],
)
@pytest.mark.parametrize(
    "fields",
    [
        {"content": BLOCK + "So."},
        {"content": BLOCK + "So.", "reasoning_content": "Hm."},
        {"content": "<think></think>So.", "reasoning_content": "Hm."},
        {"content": "Hm.\n</think>\n\nSo.", "reasoning_content": "Hm."},
        {"reasoning_content": BLOCK},
    ],
)
def test_no_think_block_is_doubled(encode, template, fields):
    clean = encode(template, ASK, turn("assistant", "So.", reasoning_content="Hm."))
    assert encode(template, ASK, turn("assistant", "So.") | fields) == clean


def test_a_template_that_opens_the_think_block_itself(encode):
    answer = turn("assistant", BLOCK + "So.")
    assert encode(simple("<think>\n{{ m.content }}"), ASK, answer)[1] == [BLOCK + "So.</s>"]


def test_a_think_block_that_is_never_closed(encoder_for):
    row = {"messages": [ASK, turn("assistant", "<think>\nHm, and")]}
    assert "never closed" in encode_row(encoder_for("qwen3"), row).detail
    assert encode_row(encoder_for("smollm2"), row).loss_mask.any()


def test_two_different_chains_are_both_kept(encode):
    answer = turn("assistant", BLOCK + "So.", reasoning_content="Ah.")
    assert encode("qwen3", ASK, answer)[1] == ["<think>\nAh.\nHm.\n</think>\n\nSo.<|im_end|>"]


def test_a_turn_of_reasoning_alone_is_trained(encode):
    answer = turn("assistant", "", reasoning_content="Hm.")
    assert encode("qwen3", ASK, answer)[1] == [BLOCK + "<|im_end|>"]


def test_a_results_own_tags_are_printed_once_and_noted(encode):
    tagged = result(1) | {"content": "<tool_response>\nsecret tide 1\n</tool_response>"}
    *clean, notes = encode("qwen2_5", ASK, CALLING, result(1), LAST)
    assert notes == ()
    assert encode("qwen2_5", ASK, CALLING, tagged, LAST) == (*clean, ("tagged_result",))
    page = result(1) | {"content": "<html>tide</html>"}
    assert "<html>tide</html>" in encode("qwen2_5", ASK, CALLING, page, LAST)[0]


def test_results_without_a_link_answer_the_calls_in_order(encode):
    template = simple("{{ m.content }}").replace("{% else %}", "{% else %}{{ m.tool_call_id }}:")
    calling = CALLING | {"tool_calls": [call(1, "Cork"), call(2, "Oban")]}
    text = encode(template, ASK, calling, result(2), turn("tool", "low"), LAST)[0]
    assert "call00002:secret tide 2" in text and "call00001:low" in text


def test_tags_that_miss_a_part_of_a_turn(encode):
    tagged = "{{ m.reasoning_content }} {% generation %}{{ m.content }}{% endgeneration %}"
    answer = turn("assistant", "So.", reasoning_content="Hm.")
    assert encode(simple(tagged), ASK, answer)[1] == ["Hm. So.</s>"]


def test_ranges_that_are_not_trained(encode):
    content = " " + BLOCK + "Wrong. Right."
    ranges = [(content.index(text), len(text)) for text in ("Hm", "Wrong.")]
    detail = [{"begin_offset": at, "end_offset": at + n - 1, "train": False} for at, n in ranges]
    under = encode("qwen3", ASK, turn("assistant", content, train_detail=detail))[1]
    assert under == ["<think>\n", ".\n</think>\n\n", " Right.<|im_end|>"]


@pytest.mark.parametrize(
    ("template", "messages", "columns", "note"),
    [
        ("smollm2", [ASK, LAST], {"tools": TOOLS}, "dropped_tools"),
        (
            simple("{% for c in m.tool_calls %}{{ c.function.name }}(){% endfor %}"),
            [ASK, CALLING],
            {},
            "dropped_argument",
        ),
        ("phi4_mini", [ASK | {"tools": "tide(port)"}, LAST], {}, "unused_context:turn.tools"),
        (
            "qwen2_5",
            [ASK, LAST | {"function_calls": "f()"}],
            {},
            "unused_context:turn.function_calls",
        ),
        (
            "qwen2_5",
            [ASK, LAST],
            {"reasoning_effort": "low"},
            "unused:chat_template_kwargs.reasoning_effort",
        ),
    ],
)
def test_what_the_template_does_not_print_is_noted(encode, template, messages, columns, note):
    assert encode(template, *messages, **columns)[2] == (note,)


def test_a_rows_settings_decide_what_the_prompt_supplies(encode, encoder_for):
    answer = "The second answer.<|im_end|>"
    assert encode("qwen3", ASK, LAST, enable_thinking="false")[1:] == ([answer], ())
    assert encode("qwen3", ASK, LAST)[1] == ["<think>\n\n</think>\n\n" + answer]
    row = {"messages": [ASK, LAST], "chat_template_kwargs": {"messages": []}}
    assert encode_row(encoder_for("qwen3"), row).reason == "template_error"
