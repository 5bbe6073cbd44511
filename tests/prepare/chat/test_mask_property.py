import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.masks import TRL_TEMPLATES, encode_row, make_encoder, save_byte_tokenizer, trained

PIECES = ["word", " ", "\n", "é🥐", "<|im_end|>", "<|im_start|>assistant\n", "<|eot_id|>", "{{"]
TURNS = st.lists(
    st.tuples(
        st.sampled_from(["user", "assistant", "assistant", "system"]),
        st.lists(st.sampled_from(PIECES), max_size=4).map("".join),
    ),
    max_size=6,
)


@pytest.mark.parametrize(
    ("name", "end"),
    [("smollm2", "<|im_end|>"), ("qwen2_5", "<|im_end|>"), ("llama3_1_v2", "<|eot_id|>")],
)
def test_exactly_the_answers_are_trained(tmp_path, name, end):
    save_byte_tokenizer(tmp_path, markers=["<|im_start|>", "<|im_end|>", "<|eot_id|>"])
    encoder = make_encoder(tmp_path, chat_template=TRL_TEMPLATES / f"{name}.jinja")

    @settings(derandomize=True, max_examples=100, deadline=None, database=None)
    @given(TURNS, TURNS, st.booleans())
    def check(before, after, is_named):
        turns = [*before, ("assistant", "An answer."), *after]
        # A turn with a name takes the path with two renders.
        name = {"name": "n"} if is_named else {}
        messages = [{"role": role, "content": text} | name for role, text in turns]
        under = trained(encoder, encode_row(encoder, {"messages": messages}))
        answers = [text.strip() for role, text in turns if role == "assistant" and text.strip()]
        assert all(run.endswith(end) for run in under)
        assert [run.removesuffix(end).strip() for run in under] == answers

    check()
