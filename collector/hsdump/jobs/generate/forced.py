"""Sampling one reply, with text forced into it where a row's rules say so.

A stock server cannot force tokens, so each run of sampled text is a request of its own.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from hsdump.jobs.generate.prompts import Prompter
from hsdump.prepare.rows.conversation import RowError
from hsdump.prepare.rows.fields import check_unicode, fields, unpacked

PREFIX_TRIGGER, EOS_TEXT = "<|llmci_bos|>", "<|llmci_eos|>"
FORCING_COLUMNS = "add_stop_char", "fixed_content"

Complete = Callable[..., Awaitable[dict[str, Any]]]  # Endpoint.complete, with the sampling bound


@dataclass(frozen=True)
class Rule:
    """Once a token's text contains `trigger`, `ids` are forced into the reply."""

    trigger: str
    ids: list[int]


@dataclass(frozen=True)
class Forcing:
    prefix: str = ""  # appended to the prompt
    rules: Sequence[Rule] = ()


@dataclass
class Reply:
    ids: list[int] = field(default_factory=list)
    forced: list[tuple[int, int]] = field(default_factory=list)  # [start, end) in `ids`
    finish: str = "length"


def read_forcing(data: dict[str, Any], prompter: Prompter) -> Forcing:
    found = fields(data)
    triggers, texts = (unpacked(found.get(key, [])) for key in FORCING_COLUMNS)
    if not all(isinstance(v, list) and set(map(type, v)) <= {str} for v in (triggers, texts)):
        raise RowError("bad_rules", "add_stop_char and fixed_content must be lists of strings")
    if len(triggers) != len(texts):
        raise RowError(
            "bad_rules",
            f"add_stop_char has {len(triggers)} entries and fixed_content {len(texts)}; pair them",
        )
    check_unicode([triggers, texts], "a forced-content rule")
    has_prefix = triggers[:1] == [PREFIX_TRIGGER]
    rules = [Rule(t, _forced_ids(text, prompter)) for t, text in zip(triggers, texts, strict=True)]
    if not all(rule.ids for rule in rules):
        raise RowError("bad_rules", "fixed_content has an empty text; remove that rule")
    return Forcing(texts[0], rules[1:]) if has_prefix else Forcing(rules=rules)


def _forced_ids(text: str, prompter: Prompter) -> list[int]:
    eos = prompter.tokenizer.eos_token_id
    return [eos] if text == EOS_TEXT and eos is not None else prompter.ids_of(text)


async def sample_reply(
    complete: Complete, prompter: Prompter, prompt: list[int], budget: int, rules: Sequence[Rule]
) -> Reply:
    """Sample at most `budget` tokens. Rules fire in order, and each adds one span to `forced`."""
    reply = Reply()

    def triggers_next_rule(token: int) -> bool:
        waiting = rules[len(reply.forced) :]
        return bool(waiting) and waiting[0].trigger in prompter.token_text(token)

    while (room := budget - len(reply.ids)) > 0:
        rule = rules[len(reply.forced)] if len(reply.forced) < len(rules) else None
        if rule and reply.ids and triggers_next_rule(reply.ids[-1]):
            if _force(reply, rule.ids[:room], prompter.end_ids):
                break
            continue
        trigger = rule.trigger if rule else None
        choice = await complete(
            prompt + reply.ids,
            max_tokens=1 if trigger == "" else room,  # a stop string cannot be empty
            stop=[trigger] if trigger else None,
        )
        ids, finish = choice["token_ids"], choice["finish_reason"]
        # The server notices a trigger late when its token also holds half a character.
        missed = [at for at, token in enumerate(ids[:-1]) if rule and triggers_next_rule(token)]
        reply.ids += ids[: missed[0] + 1] if missed else ids
        paused = finish == "length" if trigger == "" else choice.get("stop_reason") == trigger
        if not rule or not (paused or missed):
            reply.finish = finish
            break
    return reply


def _force(reply: Reply, ids: list[int], end_ids: frozenset[int]) -> bool:
    """Append forced tokens up to the first end token. Return whether they end the reply."""
    end = next((at + 1 for at, token in enumerate(ids) if token in end_ids), None)
    start = len(reply.ids)
    reply.ids += ids[:end]
    reply.forced.append((start, len(reply.ids)))
    if end:
        reply.finish = "stop"
    return bool(end)
