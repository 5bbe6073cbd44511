"""`generate` on real vLLM, against plain Transformers loops."""

import copy

import pytest
import torch

from support.generation import chat, read_lines
from support.models import SMOL

pytestmark = [pytest.mark.vllm, pytest.mark.slow]
GREEDY = ("--temperature", 0)
SHORT = "Say hello", "OLD", "What is the capital of France?", "OLD", "And of Spain?"
BOS, EOS = "<|llmci_bos|>", "<|llmci_eos|>"


def prompt_text(tokenizer, messages, **kwargs):
    return tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False, **kwargs
    )


@torch.inference_mode()
def token_loop(model, tokenizer, prompt, budget, rules=()):
    """Greedy decoding that applies the rules token by token. Returns the ids and who chose them."""
    rules, queue, ids, chosen, cache, unread = list(rules), [], [], [], None, list(prompt)
    while len(ids) < budget and ids[-1:] != [tokenizer.eos_token_id]:
        last = tokenizer.decode(ids[-1:], skip_special_tokens=True)
        if ids and not queue and rules and rules[0][0] in last:
            text = rules.pop(0)[1]
            queue = [tokenizer.eos_token_id] if text == EOS else tokenizer.encode(text)
        chosen.append(int(not queue))
        if queue:
            ids.append(queue.pop(0))
        else:
            step = model(torch.tensor([unread]), past_key_values=cache, use_cache=True)
            cache, unread = step.past_key_values, []
            ids.append(int(step.logits[0, -1].argmax()))
        unread.append(ids[-1])
    return ids, chosen


def trained_runs(row):
    mask = [0, *row["loss_mask"], 0]
    edges = [at for at in range(len(mask) - 1) if mask[at] != mask[at + 1]]
    return list(zip(edges[::2], edges[1::2], strict=True))


def test_each_turn_is_the_models_reply_to_the_rewritten_history(command, thinker, reference):
    rows = [{"id": 0, "messages": chat(*SHORT)}]
    (row,) = command.lines("generate", rows, *thinker.flags, *GREEDY, "--max-tokens", 16)
    tokenizer, ids, runs = reference.tokenizer, row["input_ids"], trained_runs(row)
    assert (row["id"], len(runs), len(row["messages"])) == ("0", 2, 4)
    assert (row["finish_reasons"], row["dropped_turns"]) == (["stop", "length"], 1)
    for turn, (start, end) in enumerate(runs):
        history = row["messages"][: 2 * turn + 1]
        assert tokenizer.decode(ids[:start]) == prompt_text(tokenizer, history)
        assert ids[start:end] == token_loop(reference.model, tokenizer, ids[:start], 16)[0]
        text = tokenizer.decode(ids[start:end], skip_special_tokens=True)
        assert row["messages"][2 * turn + 1] == {"role": "assistant", "content": text}
    assert runs[-1][1] == len(ids)


def test_forced_content_matches_a_token_by_token_loop(command, thinker, reference):
    cases = [
        [(BOS, "1) "), ("\n", "2) "), ("\n", EOS)],
        [("", " well,"), (",", " then"), ("e", "!")],  # a forced token fires the next rule
        [("e a", "never"), (" ", "blocked")],  # no one token holds this trigger
        [(" ", " one two three four five six seven eight nine ten" * 2)],  # cut by the budget
        [(" ", "done<|im_end|>lost"), ("o", "unused")],
        [("e", BOS), ("<|im_end|>", "never")],
        [("e", EOS)],
    ]
    messages, tokenizer = chat("List two fruits, one word on each line"), reference.tokenizer
    rows = [
        {
            "messages": messages,
            "add_stop_char": [t for t, _ in c],
            "fixed_content": [x for _, x in c],
        }
        for c in cases
    ]
    flags = (*thinker.flags, *GREEDY, "--max-tokens", 16, "--keep-order")
    lines = command.lines("generate", rows, *flags)
    for rules, row in zip(cases, lines, strict=True):
        prefix = rules[0][1] if rules[0][0] == BOS else ""
        prompt = tokenizer.encode(prompt_text(tokenizer, messages) + prefix)
        ids, chosen = token_loop(reference.model, tokenizer, prompt, 16, rules[bool(prefix) :])
        assert row["input_ids"] == prompt + ids
        assert row["loss_mask"] == [0] * len(prompt) + chosen
        assert row["tokens"] == [len(ids)]
        text = prefix + tokenizer.decode(ids, skip_special_tokens=True)
        assert row["messages"][-1]["content"] == text
    forced = [[tokenizer.decode(r["input_ids"][a:b]) for a, b in r["forced_spans"]] for r in lines]
    assert forced[:3] == [["1) ", "2) "], [" well,", " then", "!"], []]
    assert [row["unfired_rules"] for row in lines] == [[2], [], [0, 1], [], [1], [1], []]
    assert forced[6] == ["<|im_end|>"]
    assert [lines[at]["finish_reasons"] for at in (3, 4, 6)] == [["length"], ["stop"], ["stop"]]


def test_dropped_reasoning_makes_a_row_per_turn(command, thinker, reference):
    rows = [{"id": "q", "messages": chat("Good morning", "OLD", "How are you?")}]
    flags = (*thinker.flags, *GREEDY, "--thinking", "--max-tokens", 14)
    first, second = command.lines("generate", rows, *flags)
    assert (first["id"], second["id"], first["closed"]) == ("q:t0", "q:t1", [True])
    assert second["messages"][:2] == first["messages"]
    assert first["messages"][1]["reasoning_content"]
    for row in (first, second):
        ((start, end),) = trained_runs(row)
        text = prompt_text(reference.tokenizer, row["messages"][:-1], enable_thinking=True)
        assert (row["input_ids"][:start], end) == (
            reference.tokenizer.encode(text),
            len(row["input_ids"]),
        )


def test_unfinished_replies_are_marked_and_can_be_dropped(command, thinker):
    ended = {"add_stop_char": ["", ""], "fixed_content": ["</think>", EOS]}
    never_closed = {"add_stop_char": [""], "fixed_content": [EOS]}
    rows = [{"id": at, "prompt": "Hi"} | more for at, more in enumerate([ended, never_closed, {}])]
    flags = (*thinker.flags, *GREEDY, "--thinking", "--max-tokens", 3, "--keep-order")
    lines = command.lines("generate", rows, *flags)
    assert [row["finished"] for row in lines] == [True, False, False]
    assert [row["finish_reasons"] for row in lines] == [["stop"], ["stop"], ["length"]]
    assert [row["closed"] for row in lines[:2]] == [[True], [False]]
    assert command.lines("generate", rows, *flags, "--drop-unfinished") == lines[:1]


def test_samples_have_their_own_ids_and_repeat_with_the_seed(command, thinker):
    rows = [{"prompt": "Invent a name"}] * 2
    flags = (*thinker.flags, "--n", 2, "--max-tokens", 6, "--temperature", 1.5, "--keep-order")
    lines = command.lines("generate", rows, *flags, "--seed", 3)
    assert len({row["id"] for row in lines}) == len({tuple(r["input_ids"]) for r in lines}) == 4
    assert command.lines("generate", rows, *flags, "--seed", 3) == lines


def test_later_turns_see_the_recorded_tool_call(command, thinker, reference):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": {}}}]}
    messages = [*chat("Say hello"), call, {"role": "tool", "content": "30 C"}]
    flags = (*thinker.flags, *GREEDY, "--max-tokens", 16)
    first, second = command.lines("generate", [{"messages": messages}], *flags)
    assert "tool_calls" not in first["messages"][-1]
    assert "call weather" in reference.tokenizer.decode(second["input_ids"])
    assert [len(trained_runs(row)) for row in (first, second)] == [1, 1]


def test_a_full_context_ends_the_conversation(command, thinker):
    rows = [{"messages": chat("Say hello", "OLD", "word " * 300)}, {"prompt": "word " * 300}]
    (row,) = command.lines("generate", rows, *thinker.flags, *GREEDY, "--max-tokens", 16)
    assert (row["finished"], row["dropped_turns"], len(row["messages"])) == (True, 1, 2)
    assert [(e["row"], e["status"]) for e in read_lines(command.errors)] == [(1, "skipped")]


def test_lora_replies_are_pefts(command, thinker, reference):
    from peft import PeftModel

    flags = (*thinker.flags, *GREEDY, "--max-tokens", 8, "--lora", f"tiny={thinker.adapter}")
    (row,) = command.lines("generate", [{"prompt": "Surprise me"}], *flags)
    ((start, _),) = trained_runs(row)
    adapted = PeftModel.from_pretrained(copy.deepcopy(reference.model), thinker.adapter)
    prompt, reply = row["input_ids"][:start], row["input_ids"][start:]
    assert reply == token_loop(adapted, reference.tokenizer, prompt, 8)[0]
    assert reply != token_loop(reference.model, reference.tokenizer, prompt, 8)[0]


def test_another_models_tokenizer_is_refused(command, thinker, capsys):
    assert command.status("generate", [{"prompt": "Hi"}], *thinker.flags, "--model", SMOL) == 2
    assert "another tokenizer" in capsys.readouterr().err
