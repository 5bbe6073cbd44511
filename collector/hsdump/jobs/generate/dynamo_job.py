"""Dynamo's batch rows: each `{"text"}` is one user message."""

import json
import time
from pathlib import Path
from typing import Any

from hsdump.common.errors import UsageError
from hsdump.common.terminal import log
from hsdump.common.text import decode
from hsdump.engines.vllm.client import RefusedError
from hsdump.jobs.generate.batch_file import BatchAnswerer
from hsdump.jobs.generate.config import BatchConfig
from hsdump.jobs.generate.endpoint import Endpoint, WrongReplyError
from hsdump.jobs.generate.rows import Row, RowAnswer, Sample
from hsdump.prepare.chat.loading import load_tokenizer
from hsdump.prepare.chat.tokenized import TextTokenizer
from hsdump.store.replies.records import ReplyRecord

_MAX_TOKENS = "max_completion_tokens"
_DEFAULTS = {"temperature": 0.7, _MAX_TOKENS: 8192}
_TEMPLATE_TYPES = {"model": (str,), "temperature": (int, float), _MAX_TOKENS: (int,)}


class DynamoAnswerer(BatchAnswerer):
    def __init__(self, config: BatchConfig, served: str, record: ReplyRecord | None) -> None:
        super().__init__(config, served, record)
        path = config.request_template
        self._template = _read_template(path) if path else _DEFAULTS
        self._tokenizer: TextTokenizer | None = None

    def record(self) -> ReplyRecord:
        return ReplyRecord(
            settings={"command": "batch (Dynamo)", "request_template": self._template}
        )

    def prepare(self) -> None:
        try:
            if tokenizer := load_tokenizer(self.model):
                self._tokenizer = TextTokenizer(tokenizer)
        except UsageError as error:
            log(f"Tokens will not be counted: {error}")

    async def check(self, endpoint: Endpoint) -> None:
        names = [card["id"] for card in await endpoint.client.models()]
        name = self._template.get("model", endpoint.name)
        if name not in names:
            raise UsageError(f"--request-template names the model {name!r}; the server has {names}")

    async def answer(self, row: Row, endpoint: Endpoint) -> RowAnswer:
        data, started = row.data, time.monotonic()
        reply = await self._chat(endpoint, data["text"])
        elapsed_ms = int((time.monotonic() - started) * 1000)
        try:
            choice = reply["choices"][0]
            response, finish = choice["message"]["content"] or "", choice.get("finish_reason")
            sample = Sample(reply["usage"]["completion_tokens"])
        except (LookupError, TypeError):
            raise WrongReplyError("the reply is not a chat completion") from None
        if finish == "abort":
            raise WrongReplyError("the server gave the reply up (abort)")
        counts = {
            "tokens_in": self._count_tokens(data["text"], data.get("tokens_in")),
            "tokens_out": self._count_tokens(response, data.get("tokens_out")),
        }
        line = {"index": row.index, "text": data["text"], "response": response} | counts
        line["elapsed_ms"] = elapsed_ms
        if finish:
            line["finish_reason"] = finish
        log(f"Saved row {row.index}: {counts['tokens_out']} tokens out")
        return RowAnswer([line], [sample], counts)

    async def _chat(self, endpoint: Endpoint, text: str) -> Any:
        messages = [{"role": "user", "content": text}]
        body: dict[str, Any] = {"model": endpoint.name, "messages": messages, **self._template}
        if self._template[_MAX_TOKENS] < endpoint.context:
            try:
                return await endpoint.client.post("/v1/chat/completions", body)
            except RefusedError as refusal:
                if "context length" not in str(refusal):
                    raise
        # vLLM refuses a limit that does not fit the context. None asks for the room that is left.
        return await endpoint.client.post("/v1/chat/completions", body | {_MAX_TOKENS: None})

    def _count_tokens(self, text: str, given: Any) -> int:
        if self._tokenizer is None:
            return given if type(given) is int else 0
        return len(self._tokenizer.whole(text).ids)


def _read_template(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(decode(path.read_bytes()))
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"cannot read --request-template {path}: {error}") from None
    for key, kinds in _TEMPLATE_TYPES.items():
        if not isinstance(found, dict) or type(found.get(key)) not in kinds:
            raise UsageError(
                f"--request-template {path} lacks a valid {key}; it looks like "
                '{"model": "NAME", "temperature": 0.7, "max_completion_tokens": 8192}'
            )
    if unknown := found.keys() - _TEMPLATE_TYPES.keys():
        log(f"--request-template: ignoring {', '.join(sorted(unknown))}")
    return {key: found[key] for key in _TEMPLATE_TYPES}
