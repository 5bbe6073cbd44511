"""Rewriting one conversation: the model samples its assistant turns again, in order."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby

import numpy as np

from hsdump.jobs.generate.forced import Complete, Forcing, Reply, Rule, sample_reply
from hsdump.jobs.generate.prompts import Prompter
from hsdump.jobs.generate.reasoning import ReplyParts
from hsdump.jobs.generate.rows import Sample
from hsdump.prepare.chat.tokenized import shared_length
from hsdump.prepare.rows.conversation import (
    IMAGE_MARK,
    RESULT_ROLES,
    Chat,
    Message,
    RowError,
    Tokens,
)

_CONTEXT_TOKENS = 8  # enough for a decoder to know whether a word begins
# A loop is a stretch that repeats a pattern at least four times. It must be this long, in tokens:
LOOP_AT_THE_CUT, LOOP_ANYWHERE = 64, 1024


@dataclass
class TurnGroup:
    """Consecutive turns that the model saw as one token sequence. Each group is an output row."""

    first_turn: int
    messages: list[Message] = field(default_factory=list)
    input_ids: list[int] = field(default_factory=list)
    loss_mask: list[int] = field(default_factory=list)
    finish_reasons: list[str] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    forced_spans: list[tuple[int, int]] = field(default_factory=list)
    unfired_rules: list[int] = field(default_factory=list)
    dropped_turns: int = 0
    images: Sequence[str] = ()  # as data URLs; `input_ids` has one placeholder for each

    @property
    def finished(self) -> bool:
        closed = all(sample.closed for sample in self.samples)
        return closed and set(self.finish_reasons) == {"stop"}

    def add_context(self, ids: list[int]) -> None:
        self.input_ids += ids
        self.loss_mask += [0] * len(ids)

    def add_reply(self, reply: Reply, *, closed: bool = True) -> None:
        offset = len(self.input_ids)
        mask = [1] * len(reply.ids)
        for start, end in reply.forced:
            mask[start:end] = [0] * (end - start)
            self.forced_spans.append((offset + start, offset + end))
        self.input_ids += reply.ids
        self.loss_mask += mask
        self.finish_reasons.append(reply.finish)
        self.samples.append(Sample(len(reply.ids), closed))


@dataclass
class Rewriter:
    """Samples one conversation. No turn is written after a reply that is cut, open or looping."""

    prompter: Prompter
    complete: Complete  # for a prompt with images, it takes them as `images`
    context: int
    max_tokens: int | None
    keeps_loops: bool = False
    loop: Sample | None = None  # the reply that was left out

    async def chat(self, chat: Chat, forcing: Forcing, images: Sequence[str]) -> list[TurnGroup]:
        """Rewrite a chat's assistant turns. `forcing` applies to the last one.

        A new group begins wherever the template renders an earlier turn differently.
        """
        prompter, turns = self.prompter, split_turns(chat.messages)
        history: list[Message] = []
        groups: list[TurnGroup] = []
        for turn, (context_messages, recorded_call) in enumerate(turns):
            history += context_messages
            turn_forcing = forcing if turn == len(turns) - 1 else Forcing()
            asked = with_history(chat, history)
            text = prompter.prompt_text(asked)
            prompt = prompter.ids_of_prompt(text + turn_forcing.prefix)
            added = prompter.continuation(groups[-1].input_ids, prompt) if groups else None
            sent = prompt if added is None else groups[-1].input_ids + added
            complete = partial(self.complete, images=images[: len(asked.images)])
            length = len(sent) + prompter.added_by_images(asked.images)
            reply = await self._sample(complete, sent, length, turn_forcing.rules, groups)
            if reply is None:
                return _without_turns(groups, len(turns) - turn)
            if added is None:
                groups.append(TurnGroup(turn))
            group = groups[-1]
            group.add_context(prompt if added is None else added)
            if turn_forcing.prefix:
                shared = shared_length(prompter.ids_of_prompt(text), prompt)
                group.forced_spans.append((len(sent) - (len(prompt) - shared), len(sent)))
            parts = prompter.markers.split(text, self._reply_text(sent, reply, turn_forcing.prefix))
            group.add_reply(reply, closed=parts.closed)
            unfired = range(len(reply.forced), len(turn_forcing.rules))
            group.unfired_rules = [number + bool(turn_forcing.prefix) for number in unfired]
            group.messages = [*history, _assistant_message(parts)]
            group.images = images[: len(asked.images)]
            history += recorded_call or group.messages[-1:]
        return groups

    async def tokens(self, given: Tokens) -> list[TurnGroup]:
        """Rewrite each run of ones in the loss mask."""
        contexts, group = untrained_runs(given), TurnGroup(0)
        for turn, ids in enumerate(contexts):
            sent, groups = group.input_ids + ids, [group] if turn else []
            reply = await self._sample(self.complete, sent, len(sent), (), groups)
            if reply is None:
                return _without_turns(groups, len(contexts) - turn)
            closed = True
            if self.prompter.has_tokenizer:
                before = self.prompter.text_of(sent[-_CONTEXT_TOKENS:])
                closed = self.prompter.markers.split(before, self._reply_text(sent, reply)).closed
            group.add_context(ids)
            group.add_reply(reply, closed=closed)
        return [group]

    async def _sample(
        self,
        complete: Complete,
        prompt: list[int],
        length: int,
        rules: Sequence[Rule],
        before: list[TurnGroup],
    ) -> Reply | None:
        """Return the next reply, or None if the conversation ends before it."""
        if before and (length >= self.context or not before[-1].finished):
            return None
        room = require_room(length, self.context)
        budget = min(room, self.max_tokens or room)
        reply = await sample_reply(complete, self.prompter, prompt, budget, rules)
        if not self.keeps_loops and loops(reply.ids, is_cut=reply.finish != "stop"):
            self.loop = Sample(len(reply.ids))
            return None
        return reply

    def _reply_text(self, prompt: list[int], reply: Reply, prefix: str = "") -> str:
        ids = reply.ids[:-1] if reply.finish == "stop" else reply.ids
        if not prefix:
            return self.prompter.text_of(ids)
        tail = prompt[-_CONTEXT_TOKENS:]
        return prefix + self.prompter.text_of(tail + ids)[len(self.prompter.text_of(tail)) :]


def loops(ids: list[int], *, is_cut: bool) -> bool:
    """Whether a reply was cut while it repeated itself, or did so at length before it ended."""
    sizes = (LOOP_AT_THE_CUT << step for step in range(len(ids).bit_length() if is_cut else 0))
    stretches = [ids[-size:] for size in sizes if size <= len(ids)]
    starts = range(0, len(ids) - LOOP_ANYWHERE + 1, LOOP_ANYWHERE // 4)
    return any(map(_repeats, [*stretches, *(ids[at : at + LOOP_ANYWHERE] for at in starts)]))


def _repeats(ids: list[int]) -> bool:
    """Whether the first three quarters occur again within the first quarter."""
    data = array("i", ids).tobytes()
    return data.find(data[: len(data) * 3 // 4], 1) > 0


def require_room(length: int, context: int) -> int:
    """Return how many tokens fit after a prompt, and raise a RowError if none does."""
    if length >= context:
        raise RowError(
            "too_long",
            f"a prompt of {length} tokens leaves no room in {context}; "
            "raise --max-seq-len, or the server's --max-model-len",
        )
    return context - length


def with_history(chat: Chat, history: list[Message]) -> Chat:
    num_images = sum(m["content"].count(IMAGE_MARK) for m in history) if chat.images else 0
    return replace(chat, messages=history, images=chat.images[:num_images])


def untrained_runs(given: Tokens) -> list[list[int]]:
    """Return the tokens before each run of ones in the mask. Without any, all are the prompt."""
    ids = given.input_ids.tolist()
    mask = np.zeros(len(ids)) if given.loss_mask is None else given.loss_mask
    edges = np.flatnonzero(np.diff(mask.astype(np.int8), prepend=0, append=0)).tolist()
    starts, ends = edges[::2] or [len(ids)], [0, *edges[1::2]]
    if starts[0] == 0:
        raise RowError("empty", "the loss_mask leaves no prompt; begin it with zeros")
    return [ids[end:start] for end, start in zip(ends, starts, strict=False)]


def _without_turns(groups: list[TurnGroup], count: int) -> list[TurnGroup]:
    if groups:
        groups[-1].dropped_turns = count
    return groups


def split_turns(messages: list[Message]) -> list[tuple[list[Message], list[Message]]]:
    """Return, for each turn to write, the messages before it and its recorded tool call, if any.

    A recorded tool result answers the recorded call, so later turns must see that call and not
    the new reply. A greeting before the first user turn stays as it is.
    """
    runs = [list(run) for _, run in groupby(messages, lambda m: m["role"] == "assistant")]
    turns = []
    context_messages: list[Message] = []
    for run, following in zip(runs, [*runs[1:], []], strict=True):
        if run[0]["role"] == "assistant" and _needs_reply(context_messages):
            has_result = bool(following) and following[0]["role"] in RESULT_ROLES
            turns.append((context_messages, run if has_result else []))
            context_messages = []
        else:
            context_messages = context_messages + run
    if _needs_reply(context_messages):
        turns.append((context_messages, []))
    if not turns:
        raise RowError("empty", "no user turn to answer; add one")
    return turns


def _needs_reply(messages: list[Message]) -> bool:
    return any(message["role"] in ("user", *RESULT_ROLES) for message in messages)


def _assistant_message(parts: ReplyParts) -> Message:
    reasoning = {"reasoning_content": parts.chain} if parts.chain.strip() else {}
    return {"role": "assistant", "content": parts.answer} | reasoning
