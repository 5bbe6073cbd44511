"""Rendering a Jinja chat template, with messages in the form that it needs and a fixed date.

Templates document nothing about themselves, so hsdump learns what it needs from "probe" chats:
tiny chats whose texts, such as "probeuser", are easy to find in the render.
"""

import copy
import datetime
import json
import re
from typing import Any

from hsdump.common.errors import UsageError
from hsdump.prepare.rows.conversation import Message, RowError

Tools = list[dict[str, Any]] | None

MAX_CACHED_TEMPLATES = 64  # each distinct set of a row's own template kwargs makes one

_TAG = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")
_DATE_DIRECTIVE = re.compile(r"%-?[aAbBcdDeFHIjmMpSTuwxXyYzZ]")
# Arguments of apply_chat_template, which would never reach the template.
_RESERVED = frozenset(
    {"messages", "conversation", "tools", "chat_template", "tokenize", "add_generation_prompt"}
    | {"continue_final_message", "return_assistant_tokens_mask", "sanitize_control_tokens"}
)

PROBE_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "probecall",
            "description": "A probe.",
            "parameters": {
                "type": "object",
                "properties": {"key": {"type": "string", "description": "A key."}},
                "required": ["key"],
            },
        },
    }
]
PROBE_USER = {"role": "user", "content": "probeuser"}
PROBE_ANSWER = {"role": "assistant", "content": "probeanswer"}
PROBE_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {
            "id": "probe0001",
            "type": "function",
            "function": {"name": "probecall", "arguments": {"key": "probevalue"}},
        }
    ],
}
PROBE_RESULT = {
    "role": "tool",
    "name": "probecall",
    "tool_call_id": "probe0001",
    "content": "proberesult",
}


class Template:
    """One template with its kwargs. Raises UsageError if it cannot render a plain chat."""

    def __init__(
        self, tokenizer: Any, source: str, kwargs: dict[str, Any], date: datetime.date
    ) -> None:
        if reserved := sorted(_RESERVED & kwargs.keys()):
            raise UsageError(f"--chat-template-kwargs cannot set {reserved[0]!r}; remove it")
        self._tokenizer = tokenizer
        self._kwargs = kwargs
        self._switches: dict[str, bool] = {}
        self._source = _date_macro(source, date) + source
        self.has_tags = bool(_TAG.search(source))
        if self.has_tags:
            self._source = _TAG.sub(_printing_tag, self._source)
        self._needs_parts = self._needs_json_text = self.names_calls_by_id = False
        self._learn_message_form()

    def render(
        self,
        messages: list[Message],
        tools: Tools = None,
        *,
        prompt: bool = False,
        tag_marks: tuple[str, str] = ("", ""),
    ) -> str:
        """Render a chat, or raise RowError. `tag_marks` are printed inside generation tags."""
        marks = {"hsdump_tag_marks": tag_marks} if self.has_tags else {}
        try:
            return self._apply(list(map(self._adapt, messages)), tools, prompt, **marks)
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # a template is a program: it can raise anything
            raise RowError(
                "template_error",
                f"the chat template refuses the row ({str(error)[:300]}); "
                "mend the row, or give another --chat-template",
            ) from error

    def probe(self, messages: list[Message], tools: Tools = None, *, prompt: bool = False) -> str:
        """Render a chat, or return "" if the template refuses it."""
        try:
            return self.render(messages, tools, prompt=prompt)
        except RowError:
            return ""

    def reads(self, setting: str) -> bool:
        """Whether the template mentions a kwarg of this name."""
        return bool(re.search(rf"\b{re.escape(setting)}\b", self._source))

    def is_set(self, setting: str) -> bool:
        return setting in self._kwargs

    def has_switch(self, name: str) -> bool:
        """Whether the generation prompt depends on a true or false kwarg of this name."""
        if name not in self._switches:
            self._switches[name] = self.reads(name) and self._changes_prompt(name)
        return self._switches[name]

    def _changes_prompt(self, name: str) -> bool:
        prompts = set()
        for value in (False, True):
            switched = copy.copy(self)
            switched._kwargs = self._kwargs | {name: value}
            prompts.add(str(switched.probe([PROBE_USER], prompt=True)))
        return len(prompts) > 1 and "" not in prompts

    def _apply(self, messages: list[Message], tools: Tools, prompt: bool, **marks: Any) -> str:
        return self._tokenizer.apply_chat_template(
            messages,
            tools=tools,
            chat_template=self._source,
            add_generation_prompt=prompt,
            tokenize=False,
            **self._kwargs,
            **marks,
        )

    def _learn_message_form(self) -> None:
        """Find out whether the template needs content as parts, and arguments as JSON text."""
        self._needs_parts = "probeuser" not in self.probe([PROBE_USER], prompt=True)
        if "probeuser" not in self.probe([PROBE_USER], prompt=True):
            self._needs_parts = False
            try:
                self.render([PROBE_USER], prompt=True)
            except RowError as error:
                cause = str(error.__cause__)
            else:
                cause = "it does not print the user's text"
            raise UsageError(
                f"the chat template fails on a plain chat ({cause}); "
                "check --chat-template and --chat-template-kwargs"
            )
        called: list[Message] = [PROBE_USER, PROBE_CALL]
        self._needs_json_text = "probevalue" not in self.probe(called, PROBE_TOOLS)
        call = self.probe(called, PROBE_TOOLS).rpartition("probeuser")[2]
        self.names_calls_by_id = "probe0001" in call and "probecall" not in call

    def _adapt(self, message: Message) -> Message:
        if "reasoning_content" in message:
            reasoning = message["reasoning_content"]
            message = message | {"thinking": reasoning, "reasoning": reasoning}
        if self._needs_parts:
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        if self._needs_json_text and "tool_calls" in message:
            message = message | {"tool_calls": [_as_json_text(c) for c in message["tool_calls"]]}
        return message


def _as_json_text(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _date_macro(source: str, date: datetime.date) -> str:
    """Return a macro that shadows `strftime_now`, as newer Transformers take no function for it."""
    if "strftime_now" not in source:
        return ""
    filters = "".join(
        f" | replace({directive!r}, {date.strftime(directive)!r})"
        for directive in sorted(set(_DATE_DIRECTIVE.findall(source)))
    )
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"


def _printing_tag(match: re.Match[str]) -> str:
    """Rewrite a generation tag to print its mark, with the same effect on white space."""
    left, is_end, right = match.groups()
    if is_end:
        return f"{{%{left} set _ = 0 %}}{{{{ hsdump_tag_marks[1] }}}}{{% endgeneration {right}%}}"
    return f"{{%{left} generation %}}{{{{ hsdump_tag_marks[0] }}}}{{% set _ = 0 {right}%}}"
