"""Laying a chat out so that each trained answer follows the prompt that a server would give it.

A template's render of a whole chat often differs from what the model sees and writes turn by turn.
Qwen3's takes the think block out of earlier answers, Nemotron's prints a plain answer as it comes
with thinking off, and DeepSeek-R1's opens a think block in the prompt and prints none in the chat.

So each answer is compared with its prompt. A chat stays whole if all agree, if need be with the
thinking switch set to suit its answers. Otherwise each answer gets its own conversation, which is
its prompt and then the answer.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from hsdump.prepare.chat.fitting import fit
from hsdump.prepare.chat.masker import Masker, Shape, sample_chat
from hsdump.prepare.chat.renderer import Renderer
from hsdump.prepare.chat.spans import Span
from hsdump.prepare.chat.template import Template
from hsdump.prepare.chat.tokenized import Decoded
from hsdump.prepare.rows.conversation import Chat, Message, RowError, is_answer
from hsdump.store.dump.notes import DROPPED_REASONING, NOT_AS_SERVED

THINKING_SWITCHES = ("enable_thinking", "thinking")

_OPENS_THOUGHT = re.compile(r"<think>\s*$")
_CLOSES_THOUGHT = re.compile(r"(</[^<>\s]+>|<[^<>|\s]+\|>|\[/[A-Z_]+\])\s*$")
_THOUGHT_OPENING = re.compile(r"\s*<think>\n?")
_TAIL_CHARS = 64  # of a prompt, in which its last marker is looked for
_SAMPLE_CHARS = 32  # of a text, by which it is recognized


@dataclass(frozen=True)
class Rendered:
    """A row's text, ready to tokenize."""

    text: str
    notes: list[str]  # see store/dump/notes.py
    chat: Chat | None = None  # the chat that gave the text; None for a row of plain text
    spans: list[Span] | None = None  # the trained ones, if they are known already
    seam: int | None = None  # where the prompt ends, if a token would else reach across


@dataclass(frozen=True)
class _LastAnswer:
    """A chat's render, and the prompt for its last answer."""

    template: Template
    rendered: Rendered
    spans: list[Span]
    extent: Span  # of the answer in the render, with any parts that are not trained
    prompt: str  # "" if the answer has none, such as a greeting that opens the chat

    @property
    def is_after_prompt(self) -> bool:
        return self.rendered.text.startswith(self.prompt)


class ServedForms:
    """Finds the form in which a model is served a chat's answers."""

    def __init__(self, renderer: Renderer, masker_for: Callable[[Template], Masker]) -> None:
        self._renderer, self._masker_for = renderer, masker_for
        self._shape_agrees = lru_cache(maxsize=1024)(self._sample_agrees)

    def whole(self, chat: Chat, turns: list[int]) -> Chat | None:
        """Return the chat in a mode in which these answers follow their prompts, or None."""
        for in_mode in self._modes(chat, turns):
            template = self._renderer.template_for(in_mode)
            fitted, _ = fit(template, in_mode)
            text = template.render(fitted.messages, fitted.tools)
            shape = self._masker_for(template).shape_of(fitted, text)
            if shape:
                agrees = self._shape_agrees(template, shape, tuple(turns))
            else:
                agrees = self._agrees(
                    template, fitted, text, turns, is_switched=in_mode is not chat
                )
            if agrees:
                return replace(in_mode, text=text)
        return None

    def last_answer(self, chat: Chat) -> Rendered:
        """Return the prompt for a chat's last turn, followed by that answer. Raises RowError."""
        answers = (
            self._render(self._renderer.template_for(in_mode), in_mode)
            for in_mode in self._modes(chat, [len(chat.messages) - 1])
        )
        answer = next(answers)
        if not answer.prompt:
            return answer.rendered
        if not answer.is_after_prompt:
            fitting = (a for a in answers if a.is_after_prompt and not _lost_reasoning(a))
            answer = next(fitting, answer)
        if answer.is_after_prompt:
            return self._from_prompts_end(answer)
        return self._joined(answer, chat)

    def _modes(self, chat: Chat, turns: list[int]) -> Iterator[Chat]:
        """Yield the chat, and then the chat with thinking on or off, unless that was chosen."""
        yield chat
        template = self._renderer.template_for(chat)
        if not any(name in chat.settings or template.is_set(name) for name in THINKING_SWITCHES):
            thinks = any(_reasoning(chat.messages[turn]) for turn in turns)
            switches = {name: thinks for name in THINKING_SWITCHES if template.has_switch(name)}
            if switches:
                yield replace(chat, settings=chat.settings | switches)

    def _sample_agrees(self, template: Template, shape: Shape, turns: tuple[int, ...]) -> bool:
        sample = sample_chat(shape)
        text = template.render(sample.messages)
        return self._agrees(template, sample, text, list(turns), is_switched=False)

    def _agrees(
        self, template: Template, chat: Chat, text: str, turns: list[int], *, is_switched: bool
    ) -> bool:
        """Whether the chat's render `text` has each of these answers as it is served."""
        for turn in _one_of_each_kind(chat.messages, turns):
            try:
                answer = self._render(template, chat.up_to(turn))
            except RowError:
                continue  # no conversation of its own could be made either
            start, end = answer.extent
            own_text = answer.rendered.text
            if answer.prompt and not (
                text.startswith(own_text[:end])
                and answer.is_after_prompt
                and self._renderer.text_tokenizer.precedes(answer.prompt, own_text, start)
                and not (is_switched and _lost_reasoning(answer))
            ):
                return False
        return True

    def _render(self, template: Template, given: Chat) -> _LastAnswer:
        chat, notes = fit(template, given)
        text, masker = template.render(chat.messages, chat.tools), self._masker_for(template)
        spans, lost = masker.spans(chat, text)
        whole_spans, (*history, last) = spans, chat.messages
        if "untrained" in last:
            unmarked = {key: value for key, value in last.items() if key != "untrained"}
            whole_spans, _ = masker.spans(replace(chat, messages=[*history, unmarked]), text)
        extent = min(start for start, _ in whole_spans), max(end for _, end in whole_spans)
        try:
            prompt = template.render(history, chat.tools, prompt=True) if history else ""
        except RowError:
            prompt = ""
        if history and history[-1]["role"] == "assistant" and not text.startswith(prompt):
            prompt = ""  # it continues the answer before it
        return _LastAnswer(
            template, Rendered(text, notes + lost, chat, spans), spans, extent, prompt
        )

    def _from_prompts_end(self, answer: _LastAnswer) -> Rendered:
        """Train a render that begins with the prompt from where the prompt ends."""
        rendered, seam, start = answer.rendered, len(answer.prompt), answer.extent[0]
        assert rendered.chat
        spans = [(max(first, seam), end) for first, end in answer.spans if end > seam]
        if seam < start and not _quotes(rendered.text[seam:start], rendered.chat.messages[-1]):
            spans.insert(0, (seam, start))  # else the template's tags leave out a text on purpose
        return self._with_seam(replace(rendered, spans=spans), answer.prompt)

    def _joined(self, answer: _LastAnswer, given: Chat) -> Rendered:
        """Put the answer, as the template prints it, after a prompt that the render lacks."""
        rendered, prompt, (start, _) = answer.rendered, answer.prompt, answer.extent
        *history, last = given.messages
        tail, reasoning = prompt[-_TAIL_CHARS:], _reasoning(last)
        header = self._masker_for(answer.template).header
        thought, notes = "", rendered.notes
        if isinstance(prompt, Decoded) or (reasoning and "untrained" in last):
            return _not_as_served(rendered)  # its ids or its ranges would not survive an edit
        if _OPENS_THOUGHT.search(tail):
            if "</think>" not in rendered.text[start:]:
                thought = f"{reasoning}\n</think>\n\n"
                notes = [note for note in notes if note != DROPPED_REASONING]
                start = len(rendered.text) - len(rendered.text[start:].lstrip("\n"))
            elif opening := _THOUGHT_OPENING.match(rendered.text, start):
                start = opening.end()
        elif not (header and prompt.endswith(header)):
            if not _CLOSES_THOUGHT.search(tail):
                return _not_as_served(rendered)
            if reasoning:  # with thinking off, the model writes none
                plain = _without_reasoning(last)
                if not is_answer(plain):
                    return _not_as_served(rendered)
                served = self.last_answer(replace(given, messages=[*history, plain]))
                return replace(served, notes=[*served.notes, DROPPED_REASONING])
        shift = len(prompt) + len(thought) - start
        spans = [(max(first, start) + shift, end + shift) for first, end in answer.spans]
        spans += [(len(prompt), len(prompt) + len(thought))] if thought else []
        text = prompt + thought + rendered.text[start:]
        return self._with_seam(Rendered(text, notes, rendered.chat, spans), prompt)

    def _with_seam(self, rendered: Rendered, prompt: str) -> Rendered:
        if self._renderer.text_tokenizer.precedes(prompt, rendered.text, len(prompt)):
            return rendered
        if isinstance(prompt, Decoded):
            return _not_as_served(rendered)
        return replace(rendered, seam=len(prompt))


def _one_of_each_kind(messages: list[Message], turns: list[int]) -> list[int]:
    """Pick answers that stand for all, since a check renders the whole chat before its answer."""
    last_question = max((at for at, m in enumerate(messages) if m["role"] == "user"), default=0)
    by_kind = {}
    for turn in turns:
        message, content = messages[turn], messages[turn]["content"]
        place = turn == turns[0], turn > last_question, turn == len(messages) - 1
        neighbours = [m["role"] for m in messages[max(turn - 1, 0) : turn + 2]]
        ends = content[:1].isspace(), content[-1:].isspace(), bool(content), "think>" in content
        by_kind[*place, *neighbours, *ends, *sorted(message)] = turn
    return sorted(by_kind.values())


def _reasoning(message: Message) -> str:
    inline = message["content"].rpartition("</think>")[0].replace("<think>", "", 1)
    texts = (message.get("reasoning_content", ""), inline)
    return "\n".join(dict.fromkeys(text.strip("\n") for text in texts if text.strip()))


def _without_reasoning(message: Message) -> Message:
    rest = {key: value for key, value in message.items() if key != "reasoning_content"}
    return rest | {"content": message["content"].rpartition("</think>")[2].lstrip("\n")}


def _quotes(text: str, message: Message) -> bool:
    """Whether a text has the start of an answer's reasoning or content."""
    own = (_reasoning(message), _without_reasoning(message)["content"])
    return any(each.strip() and each.strip()[:_SAMPLE_CHARS] in text for each in own)


def _lost_reasoning(answer: _LastAnswer) -> bool:
    return DROPPED_REASONING in answer.rendered.notes


def _not_as_served(rendered: Rendered) -> Rendered:
    return replace(rendered, notes=[*rendered.notes, NOT_AS_SERVED])
