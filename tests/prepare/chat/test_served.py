"""Each trained stretch follows exactly the prompt that the template gives for that turn."""

# ruff: noqa: RUF001 (DeepSeek's markers have wide bars)

import copy
import json
import random
import re

import numpy as np
import pytest

from hsdump.prepare.rows.conversation import RowError
from hsdump.prepare.rows.options import InputOptions
from hsdump.prepare.rows.rows import parse_row
from hsdump.store.dump.notes import objection
from support.masks import TRL_TEMPLATES, decode, make_encoder, runs, save_byte_tokenizer
from support.twin_chats import AGAIN, ANSWER, ASK, LAST, TOOLS, call, result, turn

TEMPLATES = sorted(path.stem for path in TRL_TEMPLATES.glob("*.jinja"))
THOUGHT = {"reasoning_content": "Some thought."}
CHATS_PER_TEMPLATE = 4


@pytest.fixture(scope="module")
def encoder_for(tmp_path_factory):
    """Its tokenizer joins blank lines, and a space to a word, as real ones do."""
    sources = "".join(path.read_text("utf-8") for path in TRL_TEMPLATES.glob("*.jinja"))
    markers = sorted(set(re.findall(r"<\|[^|<>\s]+\|>", sources)))
    folder = tmp_path_factory.mktemp("model")
    model = save_byte_tokenizer(folder, markers=markers, merges=[("Ċ", "Ċ"), ("Ġ", "A")])
    tokenizer = make_encoder(model).tokenizer

    def encoder_for(name, **options):
        encoder = make_encoder(model, chat_template=TRL_TEMPLATES / f"{name}.jinja", **options)
        encoder._tokenizer = tokenizer  # loading it takes longer than a test
        return encoder

    return encoder_for


def conversations(encoder, row):
    parsed = parse_row(row, InputOptions(input_file="unused"), native=encoder.native_names)
    split = encoder.split(parsed)
    return dict(zip(split, encoder.encode(list(split.values())), strict=True))


def random_chat(rng):
    """Every answer says `Answer N`, or calls for `PortN`, where N is its position."""
    messages = [turn("system", "Be brief.")] if rng.random() < 0.3 else []
    thinks, has_tools = rng.choice([0, 0.5, 1]), rng.random() < 0.3

    def add_answer(text, **more):
        thought = {"reasoning_content": f"Hm {len(messages)}."} if rng.random() < thinks else {}
        messages.append(turn("assistant", text, **thought, **more))

    for _ in range(rng.randint(1, 3)):
        messages.append(turn("user", f"Question {len(messages)}?"))
        if has_tools and rng.random() < 0.7:
            number = len(messages) % 10
            add_answer("", tool_calls=[call(number, f"Port{len(messages)}.")])
            messages.append(result(number))
        add_answer(rng.choice(["", "", "", "\n"]) + f"Answer {len(messages)}.")
    return {"messages": messages + [AGAIN] * (rng.random() < 0.2), "tools": has_tools and TOOLS}


def stock_prompts(tokenizer, name, row, position):
    """Yield the ids that Transformers gives as the prompt: by default, and in the answer's mode."""
    answers = [m for m in row["messages"] if m["role"] == "assistant"]
    thinks = "reasoning_content" in row["messages"][position]
    modes = {thinks, any("reasoning_content" in answer for answer in answers)}
    source = (TRL_TEMPLATES / f"{name}.jinja").read_text("utf-8")
    for switches in [{}, *({"enable_thinking": on, "thinking": on} for on in modes)]:
        for as_parts, as_json_text in ((False, False), (False, True), (True, False)):
            messages = copy.deepcopy(row["messages"][:position])
            for message in messages:
                if "reasoning_content" in message:
                    message["thinking"] = message["reasoning"] = message["reasoning_content"]
                if as_parts:
                    message["content"] = [{"type": "text", "text": message["content"]}]
                for each in message.get("tool_calls", []) if as_json_text else []:
                    each["function"]["arguments"] = json.dumps(each["function"]["arguments"])
            try:
                text = tokenizer.apply_chat_template(
                    messages,
                    tools=row["tools"] or None,
                    chat_template=source,
                    add_generation_prompt=True,
                    tokenize=False,
                    **switches,
                )
            except Exception:
                continue
            yield tokenizer.encode(text, add_special_tokens=False)


def check_chat(encoder, name, row):
    """Return how many answers were checked."""
    try:
        made = list(conversations(encoder, row).values())
    except RowError as error:
        made = [error]
    positions, tokenizer, is_complete = [], encoder.tokenizer, True
    for conversation in made:
        if isinstance(conversation, RowError) or objection(conversation.notes, ()):
            assert row["tools"] or row["messages"][0]["role"] == "system", (row, conversation)
            assert "not_as_served" not in getattr(conversation, "notes", ()), row
            is_complete = False
            continue
        ids = conversation.input_ids.tolist()
        edges = np.flatnonzero(np.diff(conversation.loss_mask.astype(int), prepend=0, append=0))
        for start, end in edges.reshape(-1, 2):
            (position,) = re.findall(r"(?:Answer |Port)(\d+)\.", decode(tokenizer, ids[start:end]))
            positions.append(int(position))
            prompts = stock_prompts(tokenizer, name, row, int(position))
            assert ids[:start] in prompts, (row, position, decode(tokenizer, ids[:start]))
    answers = [at for at, message in enumerate(row["messages"]) if message["role"] == "assistant"]
    assert positions == answers or not is_complete, row
    return len(positions)


@pytest.mark.slow
@pytest.mark.parametrize("name", TEMPLATES)
def test_each_trained_stretch_follows_its_prompt(encoder_for, name):
    rng, encoder = random.Random(name), encoder_for(name)
    rows = [random_chat(rng) for _ in range(CHATS_PER_TEMPLATE)]
    assert sum(check_chat(encoder, name, row) for row in rows)


def texts(encoder, *messages):
    """Each conversation's suffix, the end of what precedes its first answer, and its answers."""
    return {
        suffix: (
            runs(encoder.tokenizer, made.input_ids, made.loss_mask, 0)[0].rpartition("?")[2],
            *runs(encoder.tokenizer, made.input_ids, made.loss_mask),
        )
        for suffix, made in conversations(encoder, {"messages": list(messages)}).items()
    }


def test_only_the_chats_that_need_it_are_split(encoder_for):
    qwen3, first = encoder_for("qwen3"), "<think>\n\n</think>\n\nThe first answer.<|im_end|>"
    assert texts(qwen3, ASK, ANSWER) == {"": ("<|im_end|>\n<|im_start|>assistant\n", first)}
    assert texts(qwen3, ASK, ANSWER, AGAIN) == texts(qwen3, ASK, ANSWER)
    assert list(texts(qwen3, ASK, ANSWER | {"weight": 0}, AGAIN, LAST)) == [""]
    split = texts(qwen3, ASK, ANSWER, AGAIN, LAST)
    assert (list(split), split[":t0"][1:]) == ([":t0", ":t1"], (first,))
    calling = turn("assistant", "", tool_calls=[call(1, "Cork")], **THOUGHT)
    assert list(texts(qwen3, ASK, calling, result(1), LAST | THOUGHT)) == [""]
    for name in ("smollm2", "qwen2_5", "llama3_1_v2", "gemma3", "phi3"):
        assert list(texts(encoder_for(name), ASK, ANSWER, AGAIN, LAST)) == [""], name


def test_no_per_turn_keeps_the_templates_own_render(encoder_for):
    whole = texts(encoder_for("qwen3", per_turn=False), ASK, ANSWER, AGAIN, LAST)
    assert whole[""][1] == "The first answer.<|im_end|>"


def test_an_answer_ends_as_the_model_ends_it(encoder_for):
    split = texts(encoder_for("gptoss"), ASK, ANSWER, AGAIN, LAST)
    assert [each[-1].endswith("answer.<|return|>") for each in split.values()] == [True, True]


def test_thinking_is_switched_to_suit_the_answers_unless_it_was_chosen(encoder_for):
    header, end = "<|im_end|>\n<|im_start|>assistant\n", "The first answer.<|im_end|>"
    plain = texts(encoder_for("nemotron_3_nano"), ASK, ANSWER, AGAIN, LAST)
    assert plain[""][:2] == (f"{header}<think></think>", end)
    thinking = texts(encoder_for("qwen3_5_nothink"), ASK, ANSWER | THOUGHT)
    assert thinking == {"": (f"{header}<think>\n", f"Some thought.\n</think>\n\n{end}")}
    off = encoder_for("qwen3_5_nothink", chat_template_kwargs={"enable_thinking": False})
    assert texts(off, ASK, ANSWER | THOUGHT) == {"": (f"{header}<think>\n\n</think>\n\n", end)}
    (made,) = conversations(off, {"messages": [ASK, ANSWER | THOUGHT]}).values()
    assert made.notes == ("dropped_reasoning",)


def test_a_thought_that_the_prompt_opens_is_written_and_closed(encoder_for):
    r1, end = encoder_for("deepseek_r1_distill"), "The first answer.<｜end▁of▁sentence｜>"
    inline = turn("assistant", "<think>\nSome thought.\n</think>\n\nThe first answer.")
    wanted = {"": ("<｜Assistant｜><think>\n", f"Some thought.\n</think>\n\n{end}")}
    assert texts(r1, ASK, ANSWER | THOUGHT) == texts(r1, ASK, inline) == wanted
    assert texts(r1, ASK, ANSWER)[""][1] == f"\n</think>\n\n{end}"
    partly = turn("assistant", [{"text": "Wrong.", "train": False}, {"text": "Right."}])
    assert texts(r1, ASK, partly)[""][1:] == ("\n</think>\n\n", "Right.<｜end▁of▁sentence｜>")


def test_an_answer_that_cannot_follow_its_prompt_is_left_out(encoder_for, tmp_path):
    source = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    path = tmp_path / "muses.jinja"
    path.write_text(source + "{{ '<|assistant|>[MUSE]' if add_generation_prompt }}")
    (made,) = conversations(encoder_for(tmp_path / "muses"), {"messages": [ASK, LAST]}).values()
    assert objection(made.notes, ())[0] == "not_as_served"


def test_per_turn_splits_tokens_after_each_trained_run(encoder_for):
    row = {"input_ids": list(range(40)), "loss_mask": ([0] * 12 + [1] * 4) * 2 + [0] * 8}
    assert list(conversations(encoder_for("qwen3"), row)) == [""]
    split = conversations(encoder_for("qwen3", per_turn=True), row)
    assert {suffix: made.loss_mask.tolist() for suffix, made in split.items()} == {
        ":t0": [0] * 12 + [1] * 4,
        ":t1": [0] * 28 + [1] * 4,
    }
    assert split[":t1"].input_ids.tolist() == list(range(32))
