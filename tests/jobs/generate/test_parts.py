"""The small rules: deadlines, sampling defaults, loops, answers and quantiles."""

import asyncio
import time

import numpy as np
import pytest

import hsdump
from hsdump.common.options import DeadlineOptions, ModelOptions
from hsdump.jobs.generate.forced import Rule, read_forcing, sample_reply
from hsdump.jobs.generate.options import SamplingOptions
from hsdump.jobs.generate.progress import ReplyProgress
from hsdump.jobs.generate.prompts import Prompter
from hsdump.jobs.generate.readout import parse_answer
from hsdump.jobs.generate.rewrite import loops
from hsdump.jobs.generate.rows import RowAnswer, Sample
from hsdump.prepare.chat.options import TemplateOptions
from hsdump.prepare.rows.conversation import RowError


@pytest.fixture(scope="module")
def prompter(thinker_model):
    return Prompter(ModelOptions(model=thinker_model), TemplateOptions(), thinking=False)


def test_deadline_forms():
    assert DeadlineOptions(deadline="1h 30m").deadline == pytest.approx(time.time() + 5400, abs=60)
    for form in (1_900_000_000, "1900000000", "2030-03-17T17:46:40Z", "2030-03-17 19:46:40+02:00"):
        assert DeadlineOptions(deadline=form).deadline == 1_900_000_000
    for form in ("90", "soon", "nan", "inf", "-5m"):
        with pytest.raises(hsdump.UsageError, match="--deadline"):
            DeadlineOptions(deadline=form)


def test_flags_win_over_the_environment_which_only_thinking_reads(monkeypatch):
    monkeypatch.setenv("THINK_TOP_K", "-1")
    monkeypatch.setenv("THINK_TOP_P", "0.5")
    values = SamplingOptions(thinking=True, top_p=0.7).sampling({})
    assert (values["temperature"], values["top_k"], values["top_p"]) == (0.6, -1, 0.7)
    assert SamplingOptions().sampling({})["top_p"] == 1
    monkeypatch.setenv("THINK_TOP_K", "many")
    with pytest.raises(hsdump.UsageError, match="THINK_TOP_K"):
        SamplingOptions(thinking=True).sampling({})


@pytest.mark.parametrize("period", [1, 7, 90, 700])
def test_a_loop_is_found_whatever_its_period(period):
    rng = np.random.default_rng(period)
    text, pattern = (rng.integers(0, 50_000, size).tolist() for size in (3000, period))
    looping = (pattern * 9000)[: max(8 * period, 64)]
    assert loops(text + looping, is_cut=True) and not loops(text, is_cut=True)
    assert not loops(text + pattern * 3, is_cut=True)  # a third draft of the same passage
    assert not loops([*text, *looping[:900], 2], is_cut=False)  # as when asked to repeat a word
    assert loops([*(pattern * 1300)[:1300], *text], is_cut=False) == (period < 256)


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("Both? No: **C**.", "C"),
        ("答案是B。", "B"),
        ("I'm sure: (J)", "J"),
        ("A", "A"),
        ("**B. Apple**", "B"),
        ("A careful look shows that the answer is **C**.", "C"),
        ("Option B is a metal, so it is wrong.\n\nAnswer: C", "C"),
        ("The answer is A because it grows.", "A"),
        ("The correct option is (D), a fruit.", "D"),
        ("**Answer:** I think so.", None),
        ("One might say the answer is A. But no.\nFinal answer: $\\boxed{\\text{B}}$", "B"),
        ("The answer is B or C.", None),
        ("The answer is not B.", None),
        ("It is not (B).", None),
        ("A. Sand is a mineral.\nB. Iron is a metal.", None),
        ("A fruit grows on a tree.", None),
        ("The answer is Apple.", None),
        ("Answer: Z", None),
        ("", None),
    ],
)
def test_parse_answer(text, answer):
    assert parse_answer(text, 10) == answer


def test_the_progress_line_interpolates_like_numpy():
    progress = ReplyProgress(1, 0, disable=True)
    progress.start()
    assert [progress.line(0, None)[key] for key in ("chain_tokens_p90", "parse_rate")] == [0, None]
    lengths = [5, 1, 1, 40, 9, 300]
    progress.add(RowAnswer([], [Sample(n, closed=n < 300, answered=n < 9) for n in lengths]))
    line = progress.line(0, None)
    assert [line["chain_tokens_median"], line["chain_tokens_p90"]] == pytest.approx(
        np.quantile(lengths, [0.5, 0.9])
    )
    assert (line["parse_rate"], line["looped"], line["gen_tokens"]) == (0.5, 1, 356)


@pytest.mark.slow
@pytest.mark.parametrize("end", ["", "<|im_end|>"])
def test_a_reply_keeps_its_own_spelling_in_later_turns(prompter, end):
    sampled = [token for piece in ("He", "l", "lo 🦊", end) for token in prompter.ids_of(piece)]
    prompt = prompter.ids_of("Hello 🦊<|im_end|>\nNext")
    assert prompt[: len(sampled)] != sampled
    added = prompter.continuation(sampled, prompt)
    assert prompter.text_of(added) == "<|im_end|>\nNext".removeprefix(end)
    assert prompter.continuation(sampled, prompter.ids_of("Hallo 🦊<|im_end|>\nNext")) is None


@pytest.mark.slow
def test_a_trigger_that_the_server_notices_late_fires_at_its_token(prompter):
    ids = prompter.ids_of("One\nTwo")
    replies = [{"token_ids": ids, "finish_reason": "length"}]

    async def complete(prompt, **_):
        return replies.pop()

    reply = asyncio.run(sample_reply(complete, prompter, [1], 9, [Rule("\n", [2])]))
    assert (reply.ids, reply.finish) == ([*ids[:2], 2], "stop")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("triggers", "texts"), [("a", "b"), (["a"], []), (["a"], [""]), ([1], [2])]
)
def test_bad_rules_are_refused(prompter, triggers, texts):
    with pytest.raises(RowError, match="bad_rules"):
        read_forcing({"add_stop_char": triggers, "fixed_content": texts}, prompter)
