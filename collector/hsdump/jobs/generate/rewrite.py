"""One sample of one conversation: its assistant turns, written anew and in order."""

from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np

from hsdump.jobs.generate.forced import Complete, Forcing, Reply, sample_reply
from hsdump.jobs.generate.prompts import Parts, Prompter, split_chain
from hsdump.jobs.generate.rows import Sample
from hsdump.prepare.chat.tokenized import shared_length
from hsdump.prepare.rows.conversation import RESULT_ROLES, Chat, Message, RowError, Tokens

_CONTEXT_TOKENS = 8  # enough for a decoder to know whether a word begins


@dataclass
class Stretch:
    """Turns that the model saw as one token sequence. It becomes one output row."""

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

    async def chat(self, chat: Chat, forcing: Forcing) -> list[Stretch]:
        """The rules of `forcing` apply to the last turn."""
        prompter, turns = self.prompter, _turns(chat.messages)
        history: list[Message] = []
        stretches: list[Stretch] = []
        for turn, (lead, recorded_call) in enumerate(turns):
            history += lead
            own = forcing if turn == len(turns) - 1 else Forcing()
            text = prompter.prompt_text(replace(chat, messages=history))
            prompt = prompter.ids_of_prompt(text + own.prefix)
            added = prompter.continuation(stretches[-1].input_ids, prompt) if stretches else None
            sent = prompt if added is None else stretches[-1].input_ids + added
            if not (budget := self._budget(sent, is_first=turn == 0)):
                stretches[-1].dropped_turns = len(turns) - turn
                break
            reply = await sample_reply(self.complete, prompter, sent, budget, own.rules)
            if added is None:
                stretches.append(Stretch(turn))
            stretch = stretches[-1]
            stretch.add_context(prompt if added is None else added)
            if own.prefix:
                shared = shared_length(prompter.ids_of_prompt(text), prompt)
                stretch.forced_spans.append((len(sent) - (len(prompt) - shared), len(sent)))
            parts = split_chain(text, self._text(sent, reply, own.prefix))
            stretch.add_reply(reply, closed=parts.closed)
            unfired = range(len(reply.forced), len(own.rules))
            stretch.unfired_rules = [number + bool(own.prefix) for number in unfired]
            stretch.messages = [*history, _message(parts)]
            history += recorded_call or stretch.messages[-1:]
        return stretches

    async def tokens(self, given: Tokens, forcing: Forcing) -> list[Stretch]:
        """Each run of ones in the mask is a turn. With none, all the ids are the prompt."""
        if forcing.prefix or forcing.rules:
            raise RowError("bad_rules", "forced content needs messages, not input_ids")
        ids = given.input_ids.tolist()
        mask = np.zeros(len(ids)) if given.loss_mask is None else given.loss_mask
        edges = np.flatnonzero(np.diff(mask.astype(np.int8), prepend=0, append=0)).tolist()
        starts, ends = edges[::2] or [len(ids)], [0, *edges[1::2]]
        if starts[0] == 0:
            raise RowError("empty", "the loss_mask leaves no prompt; begin it with zeros")
        stretch = Stretch(0)
        for turn, (end, start) in enumerate(zip(ends, starts, strict=False)):
            sent = stretch.input_ids + ids[end:start]
            budget = self._budget(sent, is_first=turn == 0)
            # With no template, nothing can supply the end token that a cut reply lacks.
            if not budget or (turn and not stretch.finished):
                stretch.dropped_turns = len(starts) - turn
                break
            reply = await sample_reply(self.complete, self.prompter, sent, budget, ())
            closed = True
            if self.prompter.has_tokenizer:
                before = self.prompter.text_of(sent[-_CONTEXT_TOKENS:])
                closed = split_chain(before, self._text(sent, reply, "")).closed
            stretch.add_context(ids[end:start])
            stretch.add_reply(reply, closed=closed)
        return [stretch]

    def _budget(self, prompt: list[int], *, is_first: bool) -> int:
        room = max(0, self.context - len(prompt))
        if is_first and not room:
            raise RowError(
                "too_long",
                f"a prompt of {len(prompt)} tokens leaves no room in {self.context}; "
                "raise --max-seq-len, or the server's --max-model-len",
            )
        return min(room, self.max_tokens or room)

    def _text(self, prompt: list[int], reply: Reply, prefix: str) -> str:
        ids = reply.ids[:-1] if reply.finish == "stop" else reply.ids
        if not prefix:
            return self.prompter.text_of(ids)
        tail = prompt[-_CONTEXT_TOKENS:]
        return prefix + self.prompter.text_of(tail + ids)[len(self.prompter.text_of(tail)) :]


def _turns(messages: list[Message]) -> list[tuple[list[Message], list[Message]]]:
    """For each turn to write: the messages before it, and its recorded tool call, if any.

    A recorded tool result answers the recorded call, so later turns must see that call and not
    the new reply. A greeting before the first user turn stays as it is.
    """
    runs = [list(run) for _, run in groupby(messages, lambda m: m["role"] == "assistant")]
    turns = []
    lead: list[Message] = []
    for run, following in zip(runs, [*runs[1:], []], strict=True):
        if run[0]["role"] == "assistant" and _asks(lead):
            has_result = bool(following) and following[0]["role"] in RESULT_ROLES
            turns.append((lead, run if has_result else []))
            lead = []
        else:
            lead = lead + run
    if _asks(lead):
        turns.append((lead, []))
    if not turns:
        raise RowError("empty", "no user turn to answer; add one")
    return turns


def _asks(messages: list[Message]) -> bool:
    return any(message["role"] in ("user", *RESULT_ROLES) for message in messages)


def _message(parts: Parts) -> Message:
    reasoning = {"reasoning_content": parts.chain} if parts.chain.strip() else {}
    return {"role": "assistant", "content": parts.answer} | reasoning
