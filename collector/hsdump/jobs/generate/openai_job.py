"""OpenAI's batch rows, answered with the fields, messages and order of `vllm run-batch`."""

import base64
import json
import os
from typing import Any

from hsdump.engines.vllm.client import Form, RefusedError
from hsdump.jobs.generate.batch_file import BatchAnswerer
from hsdump.jobs.generate.endpoint import Endpoint
from hsdump.jobs.generate.rows import Row, RowAnswer, Sample
from hsdump.store.replies.records import ReplyRecord

_AUDIO_ROUTES = ("/v1/audio/transcriptions", "/v1/audio/translations")
_EXACT_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", *_AUDIO_ROUTES)
_SUFFIX_ROUTES = ("/score", "/rerank")


class OpenAIAnswerer(BatchAnswerer):
    is_ordered = True

    def record(self) -> ReplyRecord:
        return ReplyRecord(settings={"command": "batch (OpenAI)"})

    async def answer(self, row: Row, endpoint: Endpoint) -> RowAnswer:
        request = row.data
        status, body, error = await _send(endpoint, request["url"], request["body"])
        response = {"status_code": status, "request_id": f"vllm-batch-{_random_id()}", "body": body}
        line = {
            "id": f"vllm-{_random_id()}",
            "custom_id": request["custom_id"],
            "response": response,
        }
        tokens = ((body or {}).get("usage") or {}).get("completion_tokens") or 0
        counts = {"error_rows": int(error is not None)}
        return RowAnswer([line | {"error": error}], [Sample(tokens)], counts)


async def _send(endpoint: Endpoint, url: str, body: dict[str, Any]) -> tuple[int, Any, Any]:
    """Return the status, the reply and the error. `url` only picks a route, never a host."""
    route = url if url in _EXACT_ROUTES else next(filter(url.endswith, _SUFFIX_ROUTES), None)
    if route is None:
        routes = ", ".join(_EXACT_ROUTES + _SUFFIX_ROUTES)
        return 400, None, f"URL {url} is not a supported endpoint. Supported endpoints: {routes}."
    if body.get("stream") and route.endswith(("completions", *_AUDIO_ROUTES)):
        return 400, None, "Request must not be sent in stream mode"
    try:
        request = _audio_form(body) if route in _AUDIO_ROUTES else body
    except ValueError:
        return 400, None, "file_url must be a data URL with base64: hsdump fetches no audio"
    try:
        reply = await endpoint.client.post(route, request)
    except RefusedError as refusal:
        if refusal.status == 404 and "Not Found" in str(refusal):  # the route, not the model
            return 400, None, f"Model does not support endpoint: {url}"
        return refusal.status, None, refusal.body
    if not isinstance(reply, dict):
        return 400, None, "Unsupported response type"
    return 200, reply, None


def _audio_form(body: dict[str, Any]) -> Form:
    """Return the upload that a server takes, where a batch row has its audio in `file_url`."""
    header, _, audio = str(body.get("file_url")).partition(";base64,")
    if not (header.startswith("data:") and audio):
        raise ValueError(header)
    form = Form([("file", base64.b64decode(audio))])
    for name, value in body.items():
        if name != "file_url" and value is not None:
            key = f"{name}[]" if name == "timestamp_granularities" else name
            items = value if isinstance(value, list) else [value]
            form += [(key, item if isinstance(item, str) else json.dumps(item)) for item in items]
    return form


def _random_id() -> str:
    return os.urandom(8).hex()
