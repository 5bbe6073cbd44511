"""OpenAI's batch rows, answered with the fields, messages and order of `vllm run-batch`."""

import os
from typing import Any

from hsdump.engines.vllm.client import RefusedError
from hsdump.jobs.generate.batch_file import BatchAnswerer
from hsdump.jobs.generate.endpoint import Endpoint
from hsdump.jobs.generate.rows import Row, RowAnswer, Sample
from hsdump.store.replies.records import ReplyRecord

_EXACT_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings")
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
    if body.get("stream") and route.endswith("completions"):
        return 400, None, "Request must not be sent in stream mode"
    try:
        reply = await endpoint.client.post(route, body)
    except RefusedError as refusal:
        if refusal.status == 404 and "Not Found" in str(refusal):  # the route, not the model
            return 400, None, f"Model does not support endpoint: {url}"
        return refusal.status, None, refusal.body
    if not isinstance(reply, dict):
        return 400, None, "Unsupported response type"
    return 200, reply, None


def _random_id() -> str:
    return os.urandom(8).hex()
