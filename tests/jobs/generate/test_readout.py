"""`readout` on real vLLM, against a Transformers log-softmax over the letters."""

import pytest
import torch

from hsdump.jobs.generate.endpoint import Endpoint
from support.generation import chat, read_lines
from support.servers import serve

pytestmark = [pytest.mark.vllm, pytest.mark.slow]
ITEM = {"id": 7, "question": "Which is a fruit?", "options": ["Iron", "Apple", "Sand"]}
SHOWN = "Which is a fruit?\n\nA. Sand\nB. Iron\nC. Apple\n\nAnswer with the letter of one option."
MANY = [f"{number}" for number in range(26)]  # more than the server's --max-logprobs


@torch.inference_mode()
def letter_scores(model, tokenizer, ids, count):
    letters = tokenizer.convert_tokens_to_ids([chr(ord("A") + at) for at in range(count)])
    return model(torch.tensor([ids])).logits[0, -1, letters].log_softmax(-1).tolist()


def prompt_ids(tokenizer, text, more="", **kwargs):
    rendered = tokenizer.apply_chat_template(
        chat(text), add_generation_prompt=True, tokenize=False, **kwargs
    )
    return tokenizer.encode(rendered + more)


@pytest.fixture(params=["raw_logprobs", "processed_logprobs"])
def url(request, thinker, thinker_model):
    """A server in each mode. Both run in float32: how bfloat16 rounds depends on the CPU."""
    if request.param == "processed_logprobs":
        yield thinker.url
        return
    with serve(str(thinker_model), *thinker.engine, plugin=False) as server:
        yield server.url


def test_readout_is_the_log_softmax_over_the_letters(command, reference, url):
    rows = [ITEM | {"order": [2, 0, 1]}, {"messages": chat(" ".join(MANY)), "options": MANY}]
    few, many = command.lines("readout", rows, "--base-url", url)
    assert (few["id"], few["order"], many["id"]) == (7, [2, 0, 1], 1)
    for line, text, count in ((few, SHOWN, 3), (many, " ".join(MANY), 26)):
        ids = prompt_ids(reference.tokenizer, text)
        expected = letter_scores(reference.model, reference.tokenizer, ids, count)
        assert line["logprobs"] == pytest.approx(expected, abs=1e-3)
        assert line["prompt_tokens"] == len(ids) - 1  # SmolLM2's BOS opens every turn
    assert max(many["logprobs"]) - min(many["logprobs"]) > 2


def test_readout_after_a_supplied_chain(command, thinker, reference):
    rows = [ITEM | {"order": [2, 0, 1], "chain": "Apples grow on trees"}]
    (line,) = command.lines("readout", rows, *thinker.flags)
    chain = "Apples grow on trees\n</think>\n\n"
    ids = prompt_ids(reference.tokenizer, SHOWN, chain, enable_thinking=True)
    expected = letter_scores(reference.model, reference.tokenizer, ids, 3)
    assert line["logprobs"] == pytest.approx(expected, abs=1e-3)


def test_thinking_samples_and_the_readout_after_them(command, thinker, reference, monkeypatch):
    sent, complete = {}, Endpoint.complete

    async def spy(self, prompt, **fields):
        choice = await complete(self, prompt, **fields)
        sent[fields.get("seed")] = prompt, fields, choice["token_ids"]
        return choice

    monkeypatch.setattr(Endpoint, "complete", spy)
    question = "What is the capital of France, Paris or Rome?"
    rows = [{"messages": chat(question), "options": ["Paris", "Rome", "France"]}] * 2
    flags = (*thinker.flags, "--thinking", "--post-readout", "--n", 2, "--max-tokens", 12)
    lines = sorted(command.lines("readout", rows, *flags), key=lambda line: line["id"])
    samples = [sample for line in lines for sample in line["samples"]]
    tokenizer = reference.tokenizer
    assert sent[19][0] == prompt_ids(tokenizer, question, enable_thinking=True)
    assert any(sample["closed"] for sample in samples)
    for seed, sample in zip(range(17, 21), samples, strict=True):
        prompt, fields, ids = sent[seed]
        assert [fields[k] for k in ("temperature", "top_p", "top_k", "min_p")] == [0.6, 0.95, 20, 0]
        assert sample["text"] == tokenizer.decode(ids, skip_special_tokens=True)
        assert (sample["tokens"], sample["looped"]) == (len(ids), "</think>" not in sample["text"])
        if sample["closed"]:
            end = ids.index(tokenizer.convert_tokens_to_ids("</think>")) + 1
            context = prompt + ids[:end] + tokenizer.encode("\n\n")
            expected = letter_scores(reference.model, tokenizer, context, 3)
            assert sample["post_lp"] == pytest.approx(expected, abs=1e-3)
    (line,) = command.lines("readout", rows[:1], *flags[:-4], "--max-tokens", 1)
    assert [line["samples"][0][key] for key in ("closed", "answer", "post_lp")] == [
        False,
        None,
        None,
    ]


def test_bad_items_cost_only_themselves(command, thinker):
    changes = [{"order": [0, 0, 1]}, {"options": "AB"}, {"question": "word " * 300}, {}]
    changes.append({"messages": chat("Which is right?")})
    assert len(command.lines("readout", [ITEM | each for each in changes], *thinker.flags)) == 1
    statuses = [error["status"] for error in read_lines(command.errors)]
    assert statuses == ["invalid", "invalid", "skipped", "invalid"]
    assert command.status("readout", None, *thinker.flags, "--strict") == 1


@pytest.mark.parametrize("mode", [(), ("--thinking", "--max-tokens", 4)])
def test_latency_times_each_item_alone(command, thinker, mode):
    first, second = command.lines("readout", [ITEM] * 2, *thinker.flags, "--latency", *mode)
    assert min(first.pop("seconds"), second.pop("seconds")) > 0
    assert first == second  # every item has the seed 17
