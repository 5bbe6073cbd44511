"""From replies to the figures of a score."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

from hsdump.common.options import ModelOptions
from hsdump.engines.vllm.owned import open_servers
from hsdump.jobs.generate.prompts import Prompter
from hsdump.jobs.score.asking import Asker, ServedReply
from hsdump.jobs.score.options import ScoreConfig
from hsdump.jobs.score.prompts import Question
from hsdump.jobs.score.report import describe_score
from hsdump.jobs.score.result import (
    CacheTokens,
    ScoreResult,
    Throughput,
    acceptance,
    by_context,
    by_source,
)
from hsdump.training.rounds.proof import RoundProof
from support.models import tiny_model
from support.stub_vllm import Stub


def reply(number, accepted, *, source="a", prompt=10, extra=0):
    ids = [0] * (1 + sum(accepted) + len(accepted) + extra)
    question, drafted = Question(number, source, [0] * prompt), np.full(len(accepted), 3)
    return ServedReply(question, ids, 1.0, 3, np.array(accepted, int), drafted)


def test_rounds_are_counted_by_position_source_and_context():
    replies = [
        reply(0, [3, 0, 1]),
        reply(1, [2, 2], source="b", prompt=126),
        reply(2, [], source="c"),
    ]
    whole = acceptance(replies)
    assert (whole.conversations, whole.rounds) == (2, 5)
    assert whole.served_length == pytest.approx(2.6)
    assert [each.accepted for each in whole.by_position] == [0.8, 0.6, 0.2]
    assert {name: each.rounds for name, each in by_source(replies).items()} == {"a": 3, "b": 2}
    assert {n: each.rounds for n, each in by_context(replies).items()} == {"0-127": 4, "128-255": 1}
    assert by_source(replies)["b"].interval is None


def test_the_interval_is_over_conversations_and_not_rounds():
    """Half of 100 conversations accept every draft, so the standard error is 1.5 / 10."""
    for length in 1, 100:
        low, high = acceptance([reply(n, [3 * (n % 2)] * length) for n in range(100)]).interval
        assert (low, high) == pytest.approx((2.5 - 1.96 * 0.15, 2.5 + 1.96 * 0.15), abs=0.04)


def test_a_reply_with_a_step_that_drafted_nothing_is_noticed():
    whole, cut, skipping = (reply(0, [1, 3], extra=extra) for extra in (0, -3, 1))
    assert whole.anchors.tolist() == [10, 12]
    assert whole.is_all_rounds and cut.is_all_rounds and not skipping.is_all_rounds
    assert not reply(0, [1, 3], extra=-4).is_all_rounds and not reply(0, []).is_all_rounds


def test_the_load_stays_on_until_the_last_timed_request_ends():
    stub = Stub(str(tiny_model()))

    async def hold_the_first(body):
        while body["prompt"] == [0] and stub.count < 30:
            await asyncio.sleep(0.001)

    async def ask(config):
        prompter = Prompter(ModelOptions(model=tiny_model()), config, thinking=None)
        async with open_servers(config, list) as servers:
            questions = [Question(n, "a", [n]) for n in range(12)]
            asker = Asker(servers, config, prompter, drafts=False)
            return await asker.ask(questions, None, concurrency=4)

    stub.before = hold_the_first
    with stub.serving():
        replies = asyncio.run(ask(ScoreConfig(drafter="ngram", base_url=stub.url)))
    assert [each.question.number for each in replies] == list(range(12))
    assert stub.count >= 30 and stub.peak <= 4


@pytest.mark.parametrize(
    ("ratios", "verdict"),
    [
        ((1.4, 1.2, 0.9), "stops paying between 16 and 256"),
        ((1.4, 1.2, 1.1), "pays at all of these"),
        ((0.9, 0.9, 0.8), "does not pay at any"),
        ((0.9, 1.1, 0.8), "pays only at 16"),
    ],
)
def test_the_table_says_where_speculation_pays(ratios, verdict):
    speedup = dict(zip((1, 16, 256), ratios, strict=True))
    result = ScoreResult(
        **vars(acceptance([reply(0, [1])])),
        **dict.fromkeys(["speculative_config", "expected_length", "rounds_that_differ"]),
        **{name: {} for name in ("by_source", "by_context", "left_out")},
        drafter="out\x1b[2J",
        model="m",
        proof=RoundProof("skipped", "--skip-proofs is set"),
        speedup=speedup,
        tokens_per_second={level: Throughput(100 * ratio, 100) for level, ratio in speedup.items()},
        kv_cache_tokens=CacheTokens(9700, 10_000),
    )
    text = describe_score(result)
    assert verdict in text and "(-3.0%)" in text and "hybrid" not in text and "\x1b" not in text
    halved = replace(result, kv_cache_tokens=CacheTokens(5000, 10_000))
    assert "--disable-hybrid-kv-cache-manager" in describe_score(halved)
