"""Rewriting one conversation: the model samples its assistant turns again, in order."""

from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np

from hsdump.jobs.generate.forced import Complete, Forcing, Reply, sample_reply
from hsdump.jobs.generate.prompts import Prompter, ReplyParts, split_chain
from hsdump.jobs.generate.rows import Sample
from hsdump.prepare.chat.tokenized import shared_length
from hsdump.prepare.rows.conversation import RESULT_ROLES, Chat, Message, RowError, Tokens

_CONTEXT_TOKENS = 8  # enough for a decoder to know whether a word begins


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


@dataclass(frozen=True)
class Rewriter:
    prompter: Prompter
    complete: Complete
    context: int
    max_tokens: int | None

    async def chat(self, chat: Chat, forcing: Forcing) -> list[TurnGroup]:
        """Rewrite a chat's assistant turns. `forcing` applies to the last one.

        A new group begins wherever the template renders an earlier turn differently.
        """
        prompter, turns = self.prompter, _split_turns(chat.messages)
        history: list[Message] = []
        groups: list[TurnGroup] = []
        for turn, (context_messages, recorded_call) in enumerate(turns):
            history += context_messages
            turn_forcing = forcing if turn == len(turns) - 1 else Forcing()
            text = prompter.prompt_text(replace(chat, messages=history))
            prompt = prompter.ids_of_prompt(text + turn_forcing.prefix)
            added = prompter.continuation(groups[-1].input_ids, prompt) if groups else None
            sent = prompt if added is None else groups[-1].input_ids + added
            budget = self._budget(sent, is_first=turn == 0)
            if not budget:
                groups[-1].dropped_turns = len(turns) - turn
                break
            reply = await sample_reply(self.complete, prompter, sent, budget, turn_forcing.rules)
            if added is None:
                groups.append(TurnGroup(turn))
            group = groups[-1]
            group.add_context(prompt if added is None else added)
            if turn_forcing.prefix:
                shared = shared_length(prompter.ids_of_prompt(text), prompt)
                group.forced_spans.append((len(sent) - (len(prompt) - shared), len(sent)))
            parts = split_chain(text, self._reply_text(sent, reply, turn_forcing.prefix))
            group.add_reply(reply, closed=parts.closed)
            unfired = range(len(reply.forced), len(turn_forcing.rules))
            group.unfired_rules = [number + bool(turn_forcing.prefix) for number in unfired]
            group.messages = [*history, _assistant_message(parts)]
            history += recorded_call or group.messages[-1:]
        return groups

    async def tokens(self, given: Tokens, forcing: Forcing) -> list[TurnGroup]:
        """Rewrite each run of ones in the loss mask. Without any, all the ids are the prompt."""
        if forcing.prefix or forcing.rules:
            raise RowError("bad_rules", "forced content needs messages, not input_ids")
        ids = given.input_ids.tolist()
        mask = np.zeros(len(ids)) if given.loss_mask is None else given.loss_mask
        edges = np.flatnonzero(np.diff(mask.astype(np.int8), prepend=0, append=0)).tolist()
        starts, ends = edges[::2] or [len(ids)], [0, *edges[1::2]]
        if starts[0] == 0:
            raise RowError("empty", "the loss_mask leaves no prompt; begin it with zeros")
        group = TurnGroup(0)
        for turn, (end, start) in enumerate(zip(ends, starts, strict=False)):
            sent = group.input_ids + ids[end:start]
            budget = self._budget(sent, is_first=turn == 0)
            # With no template, nothing can supply the end token that a cut reply lacks.
            if not budget or (turn and not group.finished):
                group.dropped_turns = len(starts) - turn
                break
            reply = await sample_reply(self.complete, self.prompter, sent, budget, ())
            closed = True
            if self.prompter.has_tokenizer:
                before = self.prompter.text_of(sent[-_CONTEXT_TOKENS:])
                closed = split_chain(before, self._reply_text(sent, reply, "")).closed
            group.add_context(ids[end:start])
            group.add_reply(reply, closed=closed)
        return [group]

    def _budget(self, prompt: list[int], *, is_first: bool) -> int:
        room = max(0, self.context - len(prompt))
        if is_first and not room:
            raise RowError(
                "too_long",
                f"a prompt of {len(prompt)} tokens leaves no room in {self.context}; "
                "raise --max-seq-len, or the server's --max-model-len",
            )
        return min(room, self.max_tokens or room)

    def _reply_text(self, prompt: list[int], reply: Reply, prefix: str) -> str:
        ids = reply.ids[:-1] if reply.finish == "stop" else reply.ids
        if not prefix:
            return self.prompter.text_of(ids)
        tail = prompt[-_CONTEXT_TOKENS:]
        return prefix + self.prompter.text_of(tail + ids)[len(self.prompter.text_of(tail)) :]


def _split_turns(messages: list[Message]) -> list[tuple[list[Message], list[Message]]]:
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
