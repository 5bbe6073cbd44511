"""The client of `hsdump feed`.

It blocks, as a DataLoader's worker must, and receives straight into the tensors. The asyncio client
of the engines would copy each reply twice.
"""

import contextlib
import http.client
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from typing import TypeVar
from urllib.parse import urlsplit

import numpy as np
import torch

from hsdump.common.errors import EngineDownError, HsdumpError, UsageError, first_line
from hsdump.common.listening import FEED_KEY_VARIABLE, feed_key_from_environment
from hsdump.common.long_rope import require_factors
from hsdump.common.terminal import log
from hsdump.dataset.feed_protocol import (
    IDENTITY_HEADER,
    IMAGE_REQUEST_TYPE,
    INFO_ROUTE,
    RUNS_HEADER,
    STATES_ROUTE,
    TOKEN_TYPE,
    FeedInfo,
    ImageRequest,
)
from hsdump.store.containers.mapping import fresh_tensor
from hsdump.store.dump.folder import Dump
from hsdump.store.dump.view import LAYERS, Provenance
from hsdump.store.states.conversation import Conversation, GatherImages
from hsdump.store.states.stored import Encoded
from hsdump.store.states.windows import runs_of, smallest_window

T = TypeVar("T")
FIRST_CONTACT_SECONDS = 15  # a feed listens soon after its start, so more means a wrong address
SILENT_SECONDS = 300  # then the request is sent again, in case the feed's machine is gone
RETRY_SECONDS = 0.5
_TRANSIENT = (
    HTTPStatus.REQUEST_TIMEOUT,
    HTTPStatus.BAD_GATEWAY,
    HTTPStatus.SERVICE_UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT,
)


@dataclass(frozen=True)
class FeedMatch:
    """A check for FeedClient. It raises UsageError unless the feed's states fit these dumps."""

    dumps: Sequence[Dump]
    layers: tuple[int, ...]  # those that are read; the dumps may have more

    def __call__(self, info: FeedInfo, name: str) -> None:
        theirs = Provenance(name, info.settings, info.engine, info.tokenizer, info.images)
        for dump in self.dumps:
            ours = Provenance.of(dump)
            if ours.images and not theirs.images:
                raise UsageError(f"{dump.root} has images: start {name} with --images")
            require_factors(name, info.engine.conditions, dump.settings.max_seq_len)
            window = dump.settings.window
            if window != smallest_window([window, info.settings.window]):
                raise UsageError(
                    f"{name} has only windows of {info.settings.window:,}, and {dump.root} needs "
                    "more: start the feed with --model, or on a dump with more"
                )
            if info.settings.layers == self.layers:
                ours.facts[LAYERS] = theirs.facts[LAYERS]
            if lines := list(ours.differences(theirs)):
                lead = f"{dump.root} and {name} differ. Start the feed with the dump's settings:"
                raise UsageError("\n".join([lead, *lines]))


class _RetryError(Exception):
    """The feed answers, but it is starting or busy, or has restarted since it was checked."""


class FeedClient:
    """Asks a feed for states. It holds no socket and no key, so it can be shared and pickled."""

    def __init__(self, url: str, timeout: float, check: Callable[[FeedInfo, str], None]) -> None:
        """`check` raises for an unsuitable feed. It runs again if the feed restarts."""
        self._timeout, self._check = timeout, check
        try:
            parts = urlsplit(url)
            self._address = parts.hostname or "", parts.port
            if parts.scheme not in ("http", "https") or not parts.hostname or "@" in url:
                raise ValueError
        except ValueError:
            raise UsageError(
                "the feed's address must be like http://localhost:8000, with its key, if it has "
                f"one, in ${FEED_KEY_VARIABLE}"
            ) from None
        self._is_secure, self._base = parts.scheme == "https", parts.path.rstrip("/")
        self._base, self.name = self._base.removesuffix("/v1"), f"the feed at {parts.netloc}"
        self._retry(self._read_info, min(timeout, FIRST_CONTACT_SECONDS))

    def states(
        self, wanted: Conversation, position_ids: np.ndarray, gather: GatherImages
    ) -> tuple[Encoded, tuple[int, ...]]:
        """Return the states of these tokens of a conversation, and the layers that they hold."""
        return self._retry(partial(self._read_states, wanted, position_ids, gather), self._timeout)

    def _read_info(self) -> None:
        with self._request("GET", INFO_ROUTE, None, {}) as reply:
            try:
                info = FeedInfo.model_validate_json(reply.read())
            except ValueError:
                raise UsageError(f"{self.name} is not a feed of this version of hsdump") from None
        self._check(info, self.name)
        self.info = info

    def _read_states(
        self, wanted: Conversation, position_ids: np.ndarray, gather: GatherImages
    ) -> tuple[Encoded, tuple[int, ...]]:
        info, input_ids = self.info, wanted.input_ids
        body, headers = input_ids.astype(TOKEN_TYPE).tobytes(), {IDENTITY_HEADER: info.identity}
        if prompt := wanted.image_prompt:
            request = ImageRequest(input_ids=input_ids, prompt=prompt)
            if info.needs_pixels:
                read = gather(prompt.images)
                request.files = {i.hash: np.frombuffer(read(i), np.uint8) for i in prompt.images}
            body, headers["Content-Type"] = request.model_dump_json().encode(), IMAGE_REQUEST_TYPE
        if len(position_ids) < len(input_ids):
            runs = np.array(runs_of(position_ids), TOKEN_TYPE)
            body, headers[RUNS_HEADER] = runs.tobytes() + body, str(len(runs))
        sizes = [len(position_ids) * tensor.part.row_bytes for tensor in info.layout.tensors]
        with self._request("POST", STATES_ROUTE, body, headers) as reply:
            if reply.length != sum(sizes):
                raise HsdumpError(f"{self.name} sends {reply.length} bytes, not {sum(sizes)}")
            tensors = [fresh_tensor([size], torch.uint8) for size in sizes]
            for tensor in tensors:
                if reply.readinto(tensor.numpy().data) < len(tensor):
                    raise ConnectionError("its reply was cut short")
        return info.parse(input_ids, tensors, position_ids), info.settings.layers

    @contextlib.contextmanager
    def _request(
        self, method: str, route: str, body: bytes | None, headers: dict[str, str]
    ) -> Iterator[http.client.HTTPResponse]:
        kind = http.client.HTTPSConnection if self._is_secure else http.client.HTTPConnection
        if key := feed_key_from_environment():
            if not (key.isascii() and key.isprintable()):  # the library's error would quote it
                raise UsageError(f"${FEED_KEY_VARIABLE} must be printable ASCII")
            headers = headers | {"Authorization": f"Bearer {key}"}
        connection = kind(*self._address, timeout=min(self._timeout, SILENT_SECONDS))
        with contextlib.closing(connection):
            connection.request(method, self._base + route, body, headers)
            with connection.getresponse() as reply:
                if reply.status != HTTPStatus.OK:
                    self._raise_for(reply.status, reply.read(500).decode(errors="replace"), route)
                yield reply

    def _raise_for(self, status: int, text: str, route: str) -> None:
        if status == HTTPStatus.UNAUTHORIZED:
            raise UsageError(f"{self.name} refuses the key: set ${FEED_KEY_VARIABLE}")
        if status in _TRANSIENT:
            raise _RetryError(text)
        if route == INFO_ROUTE:
            raise UsageError(f"{self.name} answers HTTP {status}: start one with `hsdump feed`")
        if status == HTTPStatus.CONFLICT:
            self._read_info()
            raise _RetryError(text)
        raise HsdumpError(f"{self.name} answers HTTP {status}: {text}")

    def _retry(self, request: Callable[[], T], limit: float) -> T:
        """Repeat a request until `limit` seconds after its first failure.

        A feed that answers at all gets the full timeout. Waiting for a busy feed is no failure.
        """
        started = None
        while True:
            try:
                return request()
            except (OSError, http.client.HTTPException, _RetryError) as error:
                if isinstance(error, _RetryError):
                    limit = self._timeout
                cause = first_line(error)
            if started is None:
                started = time.monotonic()
                log(f"Waiting up to {limit:g} s for {self.name} ({cause}).")
            elif time.monotonic() - started > limit:
                raise EngineDownError(
                    f"{self.name} gave no states for {limit:g} s ({cause}): check its "
                    "address, and that `hsdump feed` is running"
                )
            time.sleep(RETRY_SECONDS)
