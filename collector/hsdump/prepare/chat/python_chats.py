"""Chat encoders that are Python code in place of a Jinja template, used as vLLM uses them.

Such an encoder can tell a user's "[INST]" from its own marker, so its text must never be tokenized
again. Its ids are decoded only to find the turns in them.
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

# Takes messages, tools, whether to add the generation prompt, and template kwargs. Returns ids.
Encode = Callable[[list[Message], Tools, bool, dict[str, Any]], list[int]]

_VLLM_MODES = {
    "DeepseekV32ForCausalLM": "deepseek_v32",
    "DeepseekV4ForCausalLM": "deepseek_v4",
    "DeepseekV4ForConditionalGeneration": "deepseek_v4",
    "DeepseekV41ForCausalLM": "deepseek_v41",
}
_MASK_KEYS = ("weight", "untrained")
_MISTRAL_ID_LENGTH = 9
_MAX_TOKENS_PER_CHARACTER = 4


class PythonTemplate(Template):
    """Gives a Python encoder the interface of a template. Its renders carry their token ids."""

    def __init__(
        self, tokenizer: Any, encode: Encode, kwargs: dict[str, Any], date: datetime.date
    ) -> None:
        self._encode, self._pieces = encode, dict[tuple[int, ...], str]()
        self._lead = tokenizer.encode("a", add_special_tokens=False)  # decoders trim a first blank
        super().__init__(tokenizer, "", kwargs, date)

    def reads(self, setting: str) -> bool:
        return True  # unlike a template's source, code cannot be searched for the name

    def probe(self, messages: list[Message], tools: Tools = None, *, prompt: bool = False) -> str:
        """Probe again with reasoning, which DeepSeek's encoder demands in thinking mode."""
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
            piece, count = self._piece(tuple(ids[first:stop])), stop - first
            ends_inside_character = piece.endswith("\ufffd") and count < _MAX_TOKENS_PER_CHARACTER
            if not ends_inside_character or stop == len(ids):
                pieces.append(piece)
                starts += [length] * count
                length += len(piece)
                ends += [length] * count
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
    """Return the Python encoder of a model that has no Jinja template, if it has one."""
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

    # vLLM's validation mode refuses a chat that ends in an answer. No mode changes the tokens.
    for_prompts, path = tokenizer.tokenizer, str(tokenizer._tokenizer_path)
    for_answers = MistralTokenizer.from_file(path, mode=ValidationMode.finetuning)

    def encode(messages: list[Message], tools: Tools, prompt: bool, kwargs: dict[str, Any]) -> Any:
        request = ChatCompletionRequest.from_openai(_for_mistral(messages), tools=tools, **kwargs)
        encoder = for_answers if messages[-1]["role"] == "assistant" else for_prompts
        return encoder.encode_chat_completion(request).tokens

    return encode


def _for_mistral(messages: list[Message]) -> list[Message]:
    """Remove hsdump's own keys, and give every call and result an id that Mistral accepts."""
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
    """Return an id's last nine characters, as vLLM does, or a hash if those are not valid."""
    end = given[-_MISTRAL_ID_LENGTH:]
    fits = len(end) == _MISTRAL_ID_LENGTH and end.isascii() and end.isalnum()
    return end if fits else xxhash.xxh3_64_hexdigest(given.encode())[:_MISTRAL_ID_LENGTH]
