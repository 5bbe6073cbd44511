"""How a chat is laid out where its template prints it otherwise than it is served."""

# ruff: noqa: RUF001 (DeepSeek's markers have wide bars)

import pytest

from hsdump.store.dump.notes import objection
from support.masks import conversations, encoders_of_templates, make_encoder, runs
from support.twin_chats import AGAIN, ANSWER, ASK, LAST, call, result, turn

THOUGHT = {"reasoning_content": "Some thought."}


@pytest.fixture(scope="module")
def encoder_for(tmp_path_factory):
    return encoders_of_templates(tmp_path_factory.mktemp("model"))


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
    assert list(texts(qwen3, LAST, ASK, ANSWER, AGAIN, LAST)) == [":t1", ":t2"]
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
    only_thought = {"messages": [ASK, ANSWER, AGAIN, turn("assistant", "", **THOUGHT)]}
    assert "not_as_served" in conversations(off, only_thought)[":t1"].notes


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


def test_a_tokenizer_that_adds_a_blank_to_a_text_adds_none_after_the_prompt(tmp_path):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    pieces = [*"▁\n?:.abAHQi", "▁H"]
    backend = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [("▁", "H")]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    source = "{% for m in messages %}{{ ('Q: ' if m.role == 'user' else 'A: ') + m.content }}\n"
    source += "{% endfor %}{{ 'A: ' if add_generation_prompt }}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=source)
    tokenizer.save_pretrained(tmp_path)
    row = {"prompt": "Hi? Hi?", "response": "Hi."}
    (made,) = conversations(make_encoder(tmp_path, per_turn=True), row).values()
    spelled = [pieces[n] for n in made.input_ids]
    assert spelled[made.loss_mask.argmax() - 3 :] == ["A", ":", "▁", "H", "i", ".", "\n"]


def test_per_turn_splits_tokens_after_each_trained_run(encoder_for):
    row = {"input_ids": list(range(40)), "loss_mask": ([0] * 12 + [1] * 4) * 2 + [0] * 8}
    assert list(conversations(encoder_for("qwen3"), row)) == [""]
    split = conversations(encoder_for("qwen3", per_turn=True), row)
    assert {suffix: made.loss_mask.tolist() for suffix, made in split.items()} == {
        ":t0": [0] * 12 + [1] * 4,
        ":t1": [0] * 28 + [1] * 4,
    }
    assert split[":t1"].input_ids.tolist() == list(range(32))
