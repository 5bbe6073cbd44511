import datetime
import json

import pytest

from hsdump.common.errors import UsageError
from hsdump.prepare.rows.conversation import Chat, RowError
from support.masks import (
    TRL_TEMPLATES,
    decode,
    encode_row,
    make_encoder,
    save_byte_tokenizer,
    trained,
)
from support.models import SMOL
from support.twin_chats import AGAIN, ANSWER, ASK, LAST, ROWS, TOOLS, call, result, turn

PROMPT = "{% if add_generation_prompt %}<|assistant|>{% endif %}"
SIMPLE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}</s>{% endfor %}" + PROMPT
TAGGED = """{% for m in messages %}
  {% if m.role == 'assistant' %}
<|assistant|>
    {%- generation -%}
      {{ m.content }}
    {%- endgeneration %}</s>
  {% else %}
<|{{ m.role }}|>{{ m.content }}</s>
  {% endif %}
{% endfor %}"""
TWO_ROUNDS = ROWS["multi_turn"]


@pytest.fixture
def with_template(tmp_path):
    def make(template, *, adds_bos=False, **options):
        save_byte_tokenizer(tmp_path, template=template, adds_bos=adds_bos)
        return make_encoder(tmp_path, **options)

    return make


def trl(name):
    return (TRL_TEMPLATES / f"{name}.jinja").read_text("utf-8")


def text_of(encoder, row):
    return decode(encoder.tokenizer, encode_row(encoder, row).input_ids)


def trained_in(encoder, *messages, tools=None):
    return trained(encoder, encode_row(encoder, {"messages": list(messages), "tools": tools}))


@pytest.mark.parametrize(("template", "end"), [(SIMPLE, "</s>"), (TAGGED, "")])
def test_train_on(with_template, template, end):
    both = [f"The first answer.{end}", f"The second answer.{end}"]
    assert trained_in(with_template(template), ASK, ANSWER, AGAIN, LAST) == both
    last = with_template(template, train_on="last")
    assert trained_in(last, ASK, ANSWER, AGAIN, LAST, AGAIN) == both[1:]
    every = with_template(template, train_on="all", adds_bos=True)
    assert encode_row(every, TWO_ROUNDS).loss_mask.all()


@pytest.mark.parametrize(("template", "end"), [(SIMPLE, "</s>"), (TAGGED, "")])
def test_an_answer_with_weight_zero_is_not_trained(with_template, template, end):
    encoder = with_template(template)
    unwanted = ANSWER | {"weight": 0}
    assert trained_in(encoder, ASK, unwanted, AGAIN, LAST) == [f"The second answer.{end}"]
    assert encode_row(encoder, {"messages": [ASK, unwanted]}).reason == "marked_untrained"


def test_tags_leave_the_text_as_it_is(with_template):
    encoder = with_template(TAGGED)
    stock = encoder.tokenizer.apply_chat_template(TWO_ROUNDS["messages"], tokenize=False)
    assert text_of(encoder, TWO_ROUNDS) == stock


@pytest.mark.parametrize(
    ("prefix", "adds_bos", "count"),
    [
        ("", False, 0),
        ("", True, 1),
        ("{{ bos_token }}", True, 1),
        ("{{ bos_token }}", False, 1),
        ("{{ bos_token }}<s>", True, 1),
    ],
)
def test_one_bos(with_template, prefix, adds_bos, count):
    encoder = with_template(prefix + SIMPLE, adds_bos=adds_bos)
    start = "<s>" * count + "<|user|>A secret question?</s><|assistant|>"
    assert text_of(encoder, ROWS["plain"]) == start + "The first answer.</s>"
    assert trained_in(encoder, ASK, ANSWER) == ["The first answer.</s>"]
    assert (
        decode(encoder.tokenizer, encoder.ids_of_prompt(encoder.prompt_text(Chat([ASK])))) == start
    )


def test_length_limits(with_template):
    whole = encode_row(with_template(SIMPLE), TWO_ROUNDS)
    size, first = len(whole.input_ids), int(whole.loss_mask.argmax())
    assert encode_row(with_template(SIMPLE, max_seq_len=size), TWO_ROUNDS).notes == ()
    error = encode_row(with_template(SIMPLE, max_seq_len=size - 1), TWO_ROUNDS)
    assert (error.status, error.reason) == ("skipped", "too_long")

    cut = with_template(SIMPLE, max_seq_len=first + 3, on_too_long="truncate")
    encoded = encode_row(cut, TWO_ROUNDS)
    assert encoded.input_ids.tolist() == whole.input_ids[: first + 3].tolist()
    assert (trained(cut, encoded), encoded.notes) == (["The"], ("truncated",))
    cut = with_template(SIMPLE, max_seq_len=first, on_too_long="truncate")
    assert encode_row(cut, TWO_ROUNDS).status == "skipped"


def test_a_huge_row_is_tokenized_only_as_far_as_needed():
    row = {"messages": [ASK, turn("assistant", "The ferry left at dawn. " * 5000), AGAIN, LAST]}
    whole = encode_row(make_encoder(SMOL, max_seq_len=100_000), row)
    cut = encode_row(make_encoder(SMOL, max_seq_len=100, on_too_long="truncate"), row)
    assert cut.input_ids.tolist() == whole.input_ids[:100].tolist()
    assert cut.loss_mask.tolist() == whole.loss_mask[:100].tolist()
    assert "at least" in encode_row(make_encoder(SMOL, max_seq_len=100), row).detail


def test_the_date_is_a_setting(with_template):
    dated = "{% set f = '%-d %B %Y' %}{{ strftime_now(f) if strftime_now is defined }}" + SIMPLE
    encoder = with_template(dated, template_date=datetime.date(2024, 2, 9))
    assert encoder.uses_date
    assert text_of(encoder, ROWS["plain"]).startswith("9 February 2024<|user|>")
    assert not with_template(SIMPLE).uses_date
    for name, printed in (("gptoss", "2024-02-09"), ("llama3_2", "09 Feb 2024")):
        encoder = with_template(trl(name), template_date="2024-02-09")
        assert printed in text_of(encoder, ROWS["plain"])


def test_what_the_generation_prompt_supplies_is_not_trained(with_template):
    answer = "The first answer.<|im_end|>"
    assert trained_in(with_template(trl("qwen3")), ASK, ANSWER) == [
        "<think>\n\n</think>\n\n" + answer
    ]
    no_thinking = with_template(trl("qwen3"), chat_template_kwargs={"enable_thinking": False})
    assert trained_in(no_thinking, ASK, ANSWER) == [answer]


@pytest.mark.parametrize(
    ("name", "chat", "notes"),
    [
        ("smollm2", "tool", ("dropped_tool_call", "dropped_tools")),
        ("gptoss", "two_tools", ("dropped_tool_call", "dropped_turn")),
        ("phi3", "tool", ("dropped_tool_call", "dropped_tools", "dropped_turn")),
        ("qwen3", "earlier_reasoning", ("dropped_reasoning",)),
        ("deepseek_r1_distill", "inline_reasoning", ("dropped_reasoning",)),
        ("qwen3", "reasoning", ()),
        ("qwen3", "two_tools", ()),
    ],
)
def test_what_a_template_drops_is_noted(with_template, name, chat, notes):
    assert encode_row(with_template(trl(name)), ROWS[chat]).notes == notes


def test_an_end_marker_in_a_calls_arguments(with_template):
    calling = turn("assistant", "", tool_calls=[call(1, "a<|im_end|>b")])
    under = trained_in(with_template(trl("qwen2_5")), ASK, calling, result(1), LAST, tools=TOOLS)
    assert under[0].endswith('"a<|im_end|>b"}}\n</tool_call><|im_end|>')


def test_a_template_that_reads_the_edge_of_a_users_text(with_template):
    # Qwen3 keeps the reasoning before a user turn that is only a tool's response.
    wrapped = turn("user", "<tool_response>secret</tool_response>")
    thinking = ANSWER | {"reasoning_content": "Hm."}
    assert trained_in(with_template(trl("qwen3")), ASK, thinking, wrapped, LAST) == [
        "<think>\nHm.\n</think>\n\nThe first answer.<|im_end|>",
        "<think>\n\n</think>\n\nThe second answer.<|im_end|>",
    ]


def test_text_that_looks_like_a_sentinel(with_template):
    lookalike = turn("user", "Zq71t0Q Zq7x1t1Q Zq81Q", name="no outline")
    for user in (lookalike, turn("user", lookalike["content"])):
        assert trained_in(with_template(SIMPLE), user, ANSWER) == ["The first answer.</s>"]


def test_a_template_without_markers(with_template):
    plain = "{% for m in messages %}[{{ m.role | upper }}]: {{ m.content }}\n{% endfor %}"
    expected = ["The first answer.", "The second answer."]
    assert trained_in(with_template(plain), ASK, ANSWER, AGAIN, LAST) == expected


def test_a_mask_is_never_guessed_and_costs_only_its_row(with_template):
    template = SIMPLE.replace(
        "{{ m.content }}",
        "{{ raise_exception('no shouting') if '!' in m.content }}"
        "{{ m.content | reverse if 'mirror' in m.content else m.content }}",
    )
    encoder = with_template(template)
    chats = [Chat([ASK, turn("assistant", text)]) for text in ("A mirror.", "Hey!", "Fine.")]
    mirrored, refused, fine = encoder.encode(chats)
    assert (mirrored.status, mirrored.reason) == ("invalid", "no_mask")
    assert refused.reason == "template_error" and "no shouting" in refused.detail
    assert trained(encoder, fine) == ["Fine.</s>"]


def test_a_template_for_tools_is_used_for_rows_with_tools(with_template):
    encoder = with_template({"default": SIMPLE, "tool_use": "TOOLS" + SIMPLE})
    assert text_of(encoder, ROWS["plain"]).startswith("<|user|>")
    assert text_of(encoder, ROWS["plain"] | {"tools": TOOLS}).startswith("TOOLS")


def test_a_tokenizer_without_offsets(tmp_path):
    from transformers import ByT5Tokenizer

    tokenizer = ByT5Tokenizer()
    tokenizer.chat_template = SIMPLE
    tokenizer.save_pretrained(tmp_path)
    under = trained_in(make_encoder(tmp_path), ASK, turn("assistant", "Voilà 🥐"), AGAIN, LAST)
    assert under == ["Voilà 🥐</s>", "The second answer.</s>"]


def test_a_tokenizer_that_trims_offsets_truncates_and_pads(tmp_path):
    from tokenizers import processors

    tokenizer = make_encoder(SMOL).tokenizer
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    tokenizer.backend_tokenizer.enable_truncation(8)
    tokenizer.backend_tokenizer.enable_padding(length=200)
    tokenizer.save_pretrained(tmp_path)
    row = {"messages": [ASK, turn("assistant", "  Two  spaces 🥐")]}
    changed, stock = (encode_row(make_encoder(model), row) for model in (tmp_path, SMOL))
    assert changed.input_ids.tolist() == stock.input_ids.tolist()
    assert changed.loss_mask.tolist() == stock.loss_mask.tolist()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_however_it_was_saved(with_template, tmp_path, encoding):
    path = tmp_path / "mine.txt"
    clean = with_template(TAGGED)
    expected = clean.template_hash, text_of(clean, TWO_ROUNDS)
    for content in (TAGGED.replace("\n", "\r\n"), json.dumps({"chat_template": TAGGED})):
        path.write_bytes(content.encode(encoding))
        encoder = with_template(SIMPLE, chat_template=path)
        assert (encoder.template_hash, text_of(encoder, TWO_ROUNDS)) == expected


@pytest.mark.parametrize(
    ("template", "options", "message"),
    [
        (None, {}, "no chat template; give one with --chat-template"),
        ("{% for %}", {}, "fails on a plain chat"),
        ("no turns here", {}, "does not print the user's text"),
        (SIMPLE, {"chat_template": "missing.jinja"}, "cannot read --chat-template"),
        (SIMPLE, {"chat_template_kwargs": {"tokenize": True}}, "cannot set 'tokenize'"),
    ],
)
def test_wrong_settings_stop_the_job(with_template, template, options, message):
    with pytest.raises(UsageError, match=message):
        encode_row(with_template(template, **options), ROWS["plain"])


def test_an_unknown_model(tmp_path):
    with pytest.raises(UsageError, match="cannot load the tokenizer"):
        encode_row(make_encoder(tmp_path / "no" / "model"), ROWS["plain"])


def test_given_tokens_need_no_tokenizer(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    row = {"input_ids": list(range(12)), "loss_mask": [1, 1, 0, 0, 1, 0, 0, 0, 1, 1, 1, 0]}
    encoder = make_encoder(tmp_path)
    assert (encoder.template_hash, encoder.uses_date) == (None, False)
    encoded = encode_row(encoder, row)
    assert (encoded.input_ids.dtype, encoded.loss_mask.dtype) == ("int32", "uint8")
    assert [encoded.input_ids.tolist(), encoded.loss_mask.tolist()] == list(row.values())
    last = encode_row(make_encoder(tmp_path, train_on="last"), row).loss_mask
    assert (last.dtype, last.nonzero()[0].tolist()) == ("uint8", [8, 9, 10])

    maskless = {"input_ids": row["input_ids"]}
    error = encode_row(encoder, maskless)
    assert isinstance(error, RowError) and error.reason == "no_mask"
    assert encode_row(make_encoder(tmp_path, train_on="all"), maskless).loss_mask.all()
    with pytest.raises(UsageError, match="--chat-template"):
        encode_row(encoder, ROWS["plain"])
