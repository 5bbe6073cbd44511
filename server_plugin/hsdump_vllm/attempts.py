"""The server's end of the meta channel.

An attempt is one try at writing an order. It starts with the first request that names its key, and
ends with a receipt.
"""

import contextlib
import logging
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import torch

from hsdump.common.errors import HsdumpError
from hsdump.common.weights import weights_revision
from hsdump.engines.vllm.channel import (
    COUNT_ARG,
    KEY_ARG,
    KEY_PATTERN,
    POSITION_ARG,
    RESTARTED,
    Answer,
    Channel,
    ChannelError,
    Meta,
    ServerInfo,
)
from hsdump.store.states.conversation import Conversation
from hsdump.store.states.layout import POST, PRE
from hsdump.store.states.norm import fit_norm, try_own_norm
from hsdump.store.writer.order import Fault, Receipt
from hsdump.store.writer.writer import UnitWriter
from hsdump_vllm.runners import NewRequest

COMMIT_THREADS = 8
ABANDONED_SECONDS = 120  # without a request or a touch of the meta file, a client counts as gone
REMEMBERED_KEYS = 4096


@dataclass
class Attempt:
    writer: UnitWriter
    lora: str | None = None
    synchronous: bool = False  # the files must exist before the HTTP reply is sent
    unfinished: set[int] = field(init=False)  # positions whose prompt has not been computed yet
    active_at: float = field(default_factory=time.monotonic)
    touched_ns: int = 0

    def __post_init__(self) -> None:
        self.unfinished = set(range(len(self.writer.order.conversations)))

    def refuse(self, position: int, fault: Fault) -> None:
        self.writer.refuse(position, fault)
        self.unfinished.discard(position)
        if not self.unfinished:
            self.writer.close()


@dataclass(frozen=True)
class Binding:
    """Ties a request to the conversation that it computes."""

    attempt: Attempt
    position: int  # of the conversation in the order


@dataclass(frozen=True)
class Probe:
    """A request that asks for the server's info, and dumps nothing."""

    key: str
    lora_path: str | None


class Attempts:
    def __init__(
        self,
        channel: Channel,
        info: ServerInfo,
        decoder: torch.nn.Module,
        logger: logging.Logger,
        abandoned_seconds: float = ABANDONED_SECONDS,
    ) -> None:
        self._abandoned_seconds = abandoned_seconds
        self._channel, self._info, self._decoder, self._logger = channel, info, decoder, logger
        self._live: dict[str, Attempt] = {}
        self._ended: OrderedDict[str, None] = OrderedDict()  # a late request must not reopen one
        self._unchanged_since: dict[tuple[str, int], float] = {}
        self._committer = ThreadPoolExecutor(COMMIT_THREADS, "hsdump-commit")
        threading.Thread(target=self._sweep_for_ever, name="hsdump-sweep", daemon=True).start()

    def bind(self, request: NewRequest) -> Binding | Probe | None:
        """Find where a request's rows go. A fault is answered through the channel, not raised."""
        key = request.extra_args[KEY_ARG]
        if not isinstance(key, str) or not KEY_PATTERN.fullmatch(key):
            self._logger.warning("hsdump ignores a request whose key is not a plain name")
            return None
        attempt = self._live.get(key)
        if attempt is None and key in self._ended:
            return None
        try:
            if attempt is None:
                meta = self._channel.read_meta(key)
                if meta.order is None:
                    return Probe(key, request.lora_path)
                if meta.instance not in (None, self._info.instance):
                    detail = "was restarted, or several servers stand behind its address"
                    self._end(key, Answer(error=Fault(reason=RESTARTED, detail=detail)))
                    return None
                attempt = self._open(key, meta)
            position = _find_position(request, attempt.writer.order.conversations)
            fault = _image_mismatch(request, attempt.writer.order.conversations[position])
            if fault:
                attempt.refuse(position, fault)
                return None
            if request.lora != attempt.lora:
                raise ChannelError(
                    f"conversation {position} ran with adapter {request.lora}, not {attempt.lora}"
                )
        except Exception as error:  # a client's file must never take the engine down
            fault = Fault(reason="bad_request", detail=str(error))
            if attempt:
                attempt.writer.close(fault)
            else:
                self._end(key, Answer(error=fault))
            return None
        return Binding(attempt, position)

    def answer_probe(self, probe: Probe, states: Mapping[str, torch.Tensor] | Fault) -> None:
        """Answer with this server's info, and with the final norm fitted to the probe's states."""
        if isinstance(states, Fault):
            return self._end(probe.key, Answer(error=states))
        info = self._info.model_copy(deep=True)
        try:
            if path := probe.lora_path:
                if not os.path.isdir(path):
                    raise ChannelError(f"its adapter is no longer in {path}: restart the server")
                info.adapter, info.adapter_revision = path, weights_revision(path)
            if info.final_state:
                seen = self._decoder, states[PRE], states[POST]
                info.record.norm = fit_norm(*seen)
                info.norm_fit = None if info.record.norm else try_own_norm(*seen)
        except Exception as error:
            return self._end(probe.key, Answer(error=Fault(reason="probe", detail=str(error))))
        self._end(probe.key, Answer(server=info))

    def _open(self, key: str, meta: Meta) -> Attempt:
        order, info = meta.order, self._info
        assert order is not None
        has_layers = set(order.layers) <= set(info.layers)
        has_final_state = info.final_state or not order.final_state
        if not (has_layers and has_final_state and order.hidden_size == info.hidden_size):
            raise ChannelError("the meta file asks for states that this server does not capture")
        attempt = self._live[key] = Attempt(UnitWriter(order, self._committer), meta.lora)
        attempt.writer.receipt.add_done_callback(partial(self._deliver, key))
        return attempt

    def _deliver(self, key: str, receipt: Future[Receipt]) -> None:
        self._end(key, Answer(**dict(receipt.result())))

    def _end(self, key: str, answer: Answer) -> None:
        self._ended[key] = None
        self._live.pop(key, None)
        if len(self._ended) > REMEMBERED_KEYS:
            self._ended.popitem(last=False)
        if answer.error:
            self._logger.warning("hsdump: attempt %s failed: %s", key, answer.error.detail)
        try:
            # With no meta file nobody waits for a receipt, and a stray request must leave none.
            if self._channel.meta_path(key).exists():
                self._channel.answer(key, answer)
        except (HsdumpError, OSError) as error:
            self._logger.error("hsdump: %s", error)

    def _sweep_for_ever(self) -> None:
        while True:
            time.sleep(min(1, self._abandoned_seconds / 5))
            for key, attempt in self._live.copy().items():
                if self._is_abandoned(key, attempt):
                    attempt.writer.close(Fault(reason="abandoned", detail="its client has gone"))
            with contextlib.suppress(OSError):
                self._remove_orphans()

    def _remove_orphans(self) -> None:
        """Remove the files of killed clients. A live one touches its meta file."""
        now, before = time.monotonic(), self._unchanged_since
        changes = self._channel.last_changes()
        self._unchanged_since = {change: before.get(change, now) for change in changes}
        for (key, _), since in self._unchanged_since.items():
            if now - since > self._abandoned_seconds and key not in self._live:
                self._channel.withdraw(key)

    def _is_abandoned(self, key: str, attempt: Attempt) -> bool:
        try:
            touched_ns = self._channel.meta_path(key).stat().st_mtime_ns
        except OSError:
            return True
        if touched_ns != attempt.touched_ns:  # only a change counts: the hosts' clocks may differ
            attempt.touched_ns, attempt.active_at = touched_ns, time.monotonic()
        return time.monotonic() - attempt.active_at > self._abandoned_seconds


def _find_position(request: NewRequest, conversations: Sequence[Conversation]) -> int:
    """Return the position in the order of the conversation that a request computes."""
    first, count = request.extra_args.get(POSITION_ARG, 0), request.extra_args.get(COUNT_ARG, 1)
    are_integers = isinstance(first, int) and isinstance(count, int)
    if not are_integers or not 0 <= first < first + count <= len(conversations):
        raise ChannelError("a request names a position that its meta file lacks")
    if count == 1 and conversations[first].images:  # `_image_mismatch` compares its tokens
        return first
    sent = request.token_ids or []
    for position, conversation in enumerate(conversations[first : first + count], first):
        if len(conversation) == len(sent) and conversation.input_ids.tolist() == sent:
            return position
    raise ChannelError(f"the tokens sent for position {first} differ from the meta file's")


def _image_mismatch(request: NewRequest, planned: Conversation) -> Fault | None:
    """Return a fault if vLLM expanded the images into other tokens than the plan has."""
    sent, count = request.token_ids or [], len(planned.images)
    if request.num_images == count and (not count or planned.input_ids.tolist() == sent):
        return None
    detail = (
        f"vLLM's prompt ({len(sent)} tokens, {request.num_images} images) differs from the plan's "
        f"({len(planned)} tokens, {count} images): use --engine transformers"
    )
    return Fault(reason="other_tokens", detail=detail)
