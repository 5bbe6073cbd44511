"""Chats that Python code turns into ids, in place of a Jinja template, as vLLM serves them.

Such an encoder may keep a user's "[INST]" apart from its own marker, so its text must never be
tokenized again. The ids are decoded only to find the turns in them.
"""

import contextlib
import datetime
import sys
from collections.abc import Callable
from typing import Any

import xxhash

from hsdump.common.errors import UsageError
from hsdump.common.model_facts import read_model_facts
from hsdump.common.options import ModelOptions
from hsdump.prepare.chat.loading import is_mistral_common
from hsdump.prepare.chat.template import Template, Tools
from hsdump.prepare.chat.tokenized import Decoded
from hsdump.prepare.rows.conversation import Message

Encode = Callable[[list[Message], Tools, bool, dict[str, Any]], list[int]]

_VLLM_MODES = {
    "DeepseekV32ForCausalLM": "deepseek_v32",
    "DeepseekV4ForCausalLM": "deepseek_v4",
    "DeepseekV4ForConditionalGeneration": "deepseek_v4",
    "DeepseekV41ForCausalLM": "deepseek_v41",
}
_MASK_KEYS = ("weight", "untrained")
_MISTRAL_ID_LENGTH = 9
_LONGEST_CHARACTER = 4  # in tokens


class PythonTemplate(Template):
    def __init__(
        self, tokenizer: Any, encode: Encode, kwargs: dict[str, Any], date: datetime.date
    ) -> None:
        self._encode, self._pieces = encode, dict[tuple[int, ...], str]()
        self._lead = tokenizer.encode("a", add_special_tokens=False)  # decoders trim a first blank
        super().__init__(tokenizer, "", kwargs, date)

    def reads(self, setting: str) -> bool:
        return True  # code cannot be searched for it

    def probe(self, messages: list[Message], tools: Tools = None, *, prompt: bool = False) -> str:
        """In thinking mode, DeepSeek's encoder refuses a last answer that has no reasoning."""
        reasoned = [
            {"reasoning_content": "probereason"} | m if m["role"] == "assistant" else m
            for m in messages
        ]
        found = super().probe(messages, tools, prompt=prompt)
        return found or super().probe(reasoned, tools, prompt=prompt)

    def _apply(self, messages: list[Message], tools: Tools, prompt: bool, **_: Any) -> str:
        ids = list(self._encode(messages, tools, prompt, self._kwargs))
        pieces, starts, ends, length, first = [], [], [], 0, 0
        for stop in range(1, len(ids) + 1):
            piece = self._piece(tuple(ids[first:stop]))
            is_cut = piece.endswith("\ufffd") and stop - first < _LONGEST_CHARACTER
            if not is_cut or stop == len(ids):
                pieces.append(piece)
                starts += [length] * (stop - first)
                ends += [length := length + len(piece)] * (stop - first)
                first = stop
        return Decoded("".join(pieces), ids, starts, ends)

    def _piece(self, ids: tuple[int, ...]) -> str:
        if ids not in self._pieces:
            lead, whole = (
                self._tokenizer.decode([*self._lead, *more], clean_up_tokenization_spaces=False)
                for more in ((), ids)
            )
            self._pieces[ids] = whole[len(lead) :]
        return self._pieces[ids]


def find_encoder(model: ModelOptions, tokenizer: Any) -> Encode | None:
    """For a model without a Jinja template."""
    from transformers import PreTrainedTokenizerBase

    if is_mistral_common(tokenizer):
        return _mistral_encoder(tokenizer)
    if type(tokenizer).apply_chat_template is not PreTrainedTokenizerBase.apply_chat_template:
        return _encoder_of(tokenizer)  # the repository's own code, as Kimi-K3 has
    try:
        mode = _VLLM_MODES.get(read_model_facts(model).architecture)
    except UsageError:  # a folder with only a tokenizer
        return None
    return _encoder_of(_vllm_tokenizer(model, mode)) if mode else None


def _encoder_of(tokenizer: Any) -> Encode:
    def encode(messages: list[Message], tools: Tools, prompt: bool, kwargs: dict[str, Any]) -> Any:
        return tokenizer.apply_chat_template(
            messages,
            tools=tools,
            add_generation_prompt=prompt,
            tokenize=True,
            return_dict=False,
            **kwargs,
        )

    return encode


def _vllm_tokenizer(model: ModelOptions, mode: str) -> Any:
    try:
        with contextlib.redirect_stdout(sys.stderr):  # vLLM's log keeps the stream that it finds
            from vllm.tokenizers import get_tokenizer
    except ImportError:
        raise UsageError(
            f"{model.model} has no chat template, and its encoder is part of vLLM: install "
            "hsdump[vllm], or give --chat-template FILE"
        ) from None
    source = model.model_dump(include={"revision", "trust_remote_code"})
    try:
        return get_tokenizer(model.model, tokenizer_mode=mode, **source)
    except ValueError as error:
        raise UsageError(f"vLLM cannot encode chats of {model.model}: {error}") from None


def _mistral_encoder(tokenizer: Any) -> Encode:
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.protocol.instruct.validator import ValidationMode
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    # vLLM's mode refuses a chat that ends in an answer. The modes differ only in what they refuse.
    asking, path = tokenizer.tokenizer, str(tokenizer._tokenizer_path)
    answered = MistralTokenizer.from_file(path, mode=ValidationMode.finetuning)

    def encode(messages: list[Message], tools: Tools, prompt: bool, kwargs: dict[str, Any]) -> Any:
        request = ChatCompletionRequest.from_openai(_for_mistral(messages), tools=tools, **kwargs)
        encoder = answered if messages[-1]["role"] == "assistant" else asking
        return encoder.encode_chat_completion(request).tokens

    return encode


def _for_mistral(messages: list[Message]) -> list[Message]:
    """Every call and result needs an id of nine characters. vLLM keeps a longer one's last nine."""
    adapted, open_ids = [], list[str]()
    for turn, message in enumerate(messages):
        message = {key: value for key, value in message.items() if key not in _MASK_KEYS}
        if calls := message.get("tool_calls"):
            open_ids = [_mistral_id(c.get("id", f"{turn}.{n}")) for n, c in enumerate(calls)]
            message["tool_calls"] = [c | {"id": id} for c, id in zip(calls, open_ids, strict=True)]
        elif message["role"] == "tool":
            in_order = open_ids.pop(0) if open_ids else str(turn)
            message["tool_call_id"] = _mistral_id(message.get("tool_call_id", in_order))
        adapted.append(message)
    return adapted


def _mistral_id(given: str) -> str:
    end = given[-_MISTRAL_ID_LENGTH:]
    fits = len(end) == _MISTRAL_ID_LENGTH and end.isascii() and end.isalnum()
    return end if fits else xxhash.xxh3_64_hexdigest(given.encode())[:_MISTRAL_ID_LENGTH]
