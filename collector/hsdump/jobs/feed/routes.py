"""The feed's HTTP routes."""

import asyncio
import contextlib
import hmac
import json
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import numpy as np
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, Metric
from pydantic import ValidationError

from hsdump.dataset.feed_protocol import (
    IDENTITY_HEADER,
    IMAGE_REQUEST_TYPE,
    INFO_ROUTE,
    RUNS_HEADER,
    STATES_ROUTE,
    TOKEN_TYPE,
    ImageRequest,
)
from hsdump.engines.in_flight import InFlightLimit
from hsdump.jobs.feed.connections import Connections
from hsdump.jobs.feed.online_files import OnlineFiles
from hsdump.jobs.feed.options import FeedConfig
from hsdump.jobs.feed.producer import STARTING, NoStatesError, Producer
from hsdump.jobs.feed.request import Request, split_runs, with_images
from hsdump.jobs.feed.transfers import json_when_done, read_body, send_file
from hsdump.jobs.prometheus import counter, gauge, metrics_text
from hsdump.prepare.rows.conversation import RowError
from hsdump.store.states.conversation import Ranges
from hsdump.store.states.layout import PRE
from hsdump.store.states.windows import positions_of

MODELS_ROUTE, COMPLETIONS_ROUTE = "/v1/models", "/v1/completions"
MAX_REQUEST_IMAGE_BYTES = 64 << 20  # as base64
MAX_HELD_IMAGE_BYTES = 256 << 20  # over all requests; further bodies wait unread in their sockets
IMAGE_LINE_TIMEOUTS = 1.5  # how long they wait there; it must outlast the stalled ones ahead
_JSON_TOKEN_BYTES, _JSON_OTHER_BYTES = 16, 4096


class Routes:
    def __init__(
        self,
        producer: Producer,
        online_files: OnlineFiles,
        connections: Connections,
        config: FeedConfig,
    ) -> None:
        self._producer, self._online_files, self._connections = producer, online_files, connections
        self._model_name = config.served_model_name or config.model or producer.settings.model
        self._authorization = config.key and f"Bearer {config.key}".encode(errors="surrogateescape")
        self._patience = config.caller_timeout
        self._num_callers = 0
        self._served: Counter[str] = Counter()
        self._image_limit = InFlightLimit(connections.max_callers)

    def application(self) -> web.Application:
        largest = _JSON_OTHER_BYTES + _JSON_TOKEN_BYTES * self._producer.settings.max_seq_len
        middlewares = [self._count_caller, self._check_request]
        application = web.Application(middlewares=middlewares, client_max_size=largest)
        application.add_routes(
            [
                web.get("/health", self._health),
                web.get("/metrics", self._metrics),
                web.get(INFO_ROUTE, self._info),
                web.post(STATES_ROUTE, self._states),
                web.get(MODELS_ROUTE, self._models),
                web.post(COMPLETIONS_ROUTE, self._completion),
            ]
        )
        return application

    @web.middleware
    async def _count_caller(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        with self._connections.handling(request.transport):
            is_caller = request.method == "POST"
            if is_caller:
                self._require_room()
            self._num_callers += is_caller
            try:
                return await handler(request)
            finally:
                self._num_callers -= is_caller

    def _require_room(self) -> None:
        if self._num_callers >= self._connections.max_callers:
            reply = web.HTTPServiceUnavailable(text="too many callers are waiting")
            reply.force_close()
            raise reply

    @web.middleware
    async def _check_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if self._authorization and request.path.startswith("/v1/"):
            given = request.headers.get("Authorization", "").encode(errors="surrogateescape")
            if not hmac.compare_digest(given, self._authorization):
                raise web.HTTPUnauthorized(text="this feed wants its key, as a bearer token")
        if request.content_type == IMAGE_REQUEST_TYPE and request.path == STATES_ROUTE:
            largest = request.client_max_size + MAX_REQUEST_IMAGE_BYTES
            request = request.clone(client_max_size=largest)
        if (request.content_length or 0) > request.client_max_size:  # before any of it is read
            raise self._too_long()
        # speculators' client drops a sample at a 503, so its routes wait for the engines.
        if not self._producer.is_ready and request.path not in (MODELS_ROUTE, COMPLETIONS_ROUTE):
            raise web.HTTPServiceUnavailable(text=STARTING)
        return await handler(request)

    async def _health(self, request: web.Request) -> web.Response:
        self._require_room()
        if reason := await self._producer.why_unavailable():
            raise web.HTTPServiceUnavailable(text=reason)
        return web.Response()

    async def _metrics(self, request: web.Request) -> web.Response:
        headers = {"Content-Type": CONTENT_TYPE_LATEST}
        return web.Response(body=metrics_text(self._collect), headers=headers)

    async def _info(self, request: web.Request) -> web.Response:
        return web.json_response(text=self._producer.info.model_dump_json())

    async def _models(self, request: web.Request) -> web.Response:
        card = {"id": self._model_name, "object": "model", "created": 0, "owned_by": "hsdump"}
        return web.json_response({"object": "list", "data": [card]})

    async def _states(self, request: web.Request) -> web.StreamResponse:
        if request.content_type != IMAGE_REQUEST_TYPE:
            return await self._answer(request, self._text_request)
        size = request.content_length or request.client_max_size
        async with contextlib.AsyncExitStack() as stack:
            try:  # an upload that has stalled cannot be told from a sound one while it waits here
                async with asyncio.timeout(IMAGE_LINE_TIMEOUTS * self._patience):
                    admission = self._image_limit.admit(size, MAX_HELD_IMAGE_BYTES)
                    await stack.enter_async_context(admission)
            except TimeoutError:
                raise web.HTTPServiceUnavailable(text="too many images are waiting") from None
            return await self._answer(request, self._image_request)

    def _text_request(self, body: bytes) -> Request:
        if len(body) % TOKEN_TYPE.itemsize:
            raise web.HTTPBadRequest(text="expected token ids as little-endian int32")
        return Request.of(self._check_text_tokens(np.frombuffer(body, TOKEN_TYPE)))

    def _image_request(self, body: bytes) -> Request:
        if not self._producer.info.images:
            raise web.HTTPBadRequest(text="this feed takes no images: start it with --images")
        try:
            given = ImageRequest.model_validate_json(body)
            for tokens in given.input_ids, given.prompt.token_ids:
                self._check_tokens(tokens)
            return with_images(given, self._producer.backend.image_token)
        except ValidationError:  # its text would quote the body
            raise web.HTTPBadRequest(
                text="expected JSON with input_ids, prompt and files"
            ) from None
        except (ValueError, RowError) as error:
            raise web.HTTPBadRequest(text=str(error)) from None

    async def _answer(
        self, request: web.Request, parse: Callable[[bytes], Request]
    ) -> web.StreamResponse:
        info, body = self._producer.info, await read_body(request, self._patience)
        if request.headers.get(IDENTITY_HEADER, info.identity) != info.identity:
            raise web.HTTPConflict(text="it was restarted with other settings")
        wanted, runs = self._wanted_rows(request.headers.get(RUNS_HEADER), body, parse)
        num_rows = sum(count for _, count in runs)
        async with _as_reply(), self._producer.states(wanted) as lease:
            response = web.StreamResponse(headers={"Content-Type": "application/octet-stream"})
            response.content_length = num_rows * info.layout.row_bytes
            response.force_close()  # so that a reply which is cut short never looks whole
            with contextlib.suppress(ConnectionError, TimeoutError):  # the caller has gone
                await response.prepare(request)
                for tensor in info.layout.tensors:
                    width = tensor.part.row_bytes
                    for segment, row, count in lease.rows(runs):
                        extent = segment.offsets[tensor.name] + row * width, count * width
                        with segment.path.open("rb") as file:
                            await send_file(request, file, *extent, self._patience)
                self._served.update(conversations=1, tokens=num_rows)
        return response

    def _wanted_rows(
        self, num_runs: str | None, body: bytes, parse: Callable[[bytes], Request]
    ) -> tuple[Request, Ranges]:
        """Return what the cache must hold, and which of its rows the caller gets."""
        bad_runs = web.HTTPBadRequest(text="expected runs that ascend, and lie within the tokens")
        try:
            runs, body = ([], body) if num_runs is None else split_runs(body, num_runs)
        except ValueError:
            raise bad_runs from None
        wanted = parse(body)
        if runs and sum(runs[-1]) > len(wanted.conversation):
            raise bad_runs
        if runs and self._producer.backend.reads_excerpts:
            wanted, runs = wanted.excerpt(positions_of(runs)), []
        self._require_memory(len(wanted.conversation))
        return wanted, runs or [(0, len(wanted.conversation))]

    async def _completion(self, request: web.Request) -> web.StreamResponse:
        try:
            prompt = json.loads(await read_body(request, self._patience))["prompt"]
            if not isinstance(prompt, list) or any(type(token) is not int for token in prompt):
                raise TypeError
            tokens = np.array(prompt, np.int64)
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            raise web.HTTPBadRequest(text="expected JSON with token ids as `prompt`") from None
        return await json_when_done(request, self._complete(tokens), self._patience)

    async def _complete(self, tokens: np.ndarray) -> dict[str, Any]:
        await self._producer.wait_until_ready()
        if PRE not in self._producer.info.layout.slots:
            raise web.HTTPBadRequest(text="this feed lacks the last state before the norm")
        tokens = self._check_text_tokens(tokens)
        self._require_memory(len(tokens), self._online_files.size_of(len(tokens)))
        async with _as_reply():
            path = await self._online_files.write(tokens)
        self._served.update(conversations=1, tokens=len(tokens))
        choice = {"index": 0, "text": "", "finish_reason": "length"}
        return {
            "id": path.stem,
            "object": "text_completion",
            "created": 0,
            "model": self._model_name,
            "choices": [choice | {"prompt_token_ids": tokens.tolist()}],
            "kv_transfer_params": {"hidden_states_path": str(path)},
        }

    def _check_text_tokens(self, tokens: np.ndarray) -> np.ndarray:
        image_token = self._producer.backend.image_token
        if image_token is not None and image_token in tokens:
            raise web.HTTPBadRequest(text="an image's tokens came without it: use `hsdump train`")
        return self._check_tokens(tokens)

    def _check_tokens(self, tokens: np.ndarray) -> np.ndarray:
        """Return the tokens as int32, unless they would crash an engine."""
        settings = self._producer.settings
        if len(tokens) > settings.max_seq_len:
            raise self._too_long()
        if not len(tokens) or tokens.min() < 0 or tokens.max() >= settings.vocab_size:
            raise web.HTTPBadRequest(text=f"expected token ids from 0 to {settings.vocab_size - 1}")
        return tokens.astype(np.int32)

    def _require_memory(self, num_rows: int, extra_bytes: int = 0) -> None:
        cache = self._producer.cache
        size = cache.size_of(num_rows) + extra_bytes
        if size > cache.capacity:
            text = f"these states take {size:,} bytes: raise the feed's --memory"
            raise web.HTTPRequestEntityTooLarge(cache.capacity, size, text=text)

    def _too_long(self) -> web.HTTPException:
        limit = self._producer.settings.max_seq_len
        text = f"this feed takes at most {limit:,} tokens (--max-seq-len)"
        if self._producer.backend.images:
            text += f", and {MAX_REQUEST_IMAGE_BYTES:,} bytes of images in base64"
        return web.HTTPRequestEntityTooLarge(limit, 0, text=text)

    def _collect(self) -> Iterator[Metric]:
        producer, cache = self._producer, self._producer.cache
        totals = {
            "conversations": ("Conversations served", self._served["conversations"]),
            "tokens": ("Tokens served", self._served["tokens"]),
            "computed_tokens": ("Tokens computed for them", producer.progress.computed_tokens),
            "recomputed": ("Conversations cached by vLLM, but not here", producer.num_recomputed),
            "failures": ("Conversations with no states", producer.progress.failed),
            "swept_files": ("Files that a trainer left behind", self._online_files.num_swept),
        }
        yield from (counter(f"feed_{name}", *total) for name, total in totals.items())
        yield gauge("feed_memory_bytes", "Held, or set aside for states on their way", cache.used)
        yield gauge("feed_memory_limit_bytes", "--memory", cache.capacity)
        yield gauge("feed_waiting", "Callers that wait for memory", cache.num_waiting)


@contextlib.asynccontextmanager
async def _as_reply() -> AsyncIterator[None]:
    """Turn a conversation's lack of states into a 422."""
    try:
        yield
    except NoStatesError as error:
        raise web.HTTPUnprocessableEntity(text=str(error)) from None
