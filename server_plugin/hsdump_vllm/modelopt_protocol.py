"""The protocol of ModelOpt's own client, which `--legacy-meta-file` turns on.

Before each request, the client writes the output path into one meta file. Its requests carry no
key, so overlapping ones cannot be told apart, and are not dumped.
"""

import logging
import os
from concurrent.futures import Future
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ConfigDict

from hsdump.engines.vllm.channel import ChannelError, ServerInfo, read_message
from hsdump.store.formats.torch_files import ModelOpt
from hsdump.store.states.conversation import Conversation
from hsdump.store.states.layout import StateSpec
from hsdump.store.writer.order import Fault, Order, Receipt
from hsdump.store.writer.writer import UnitWriter
from hsdump_vllm.attempts import Attempt, Binding
from hsdump_vllm.runners import NewRequest

_OVERLAP = "two requests without a key overlap, and the meta file could belong to either"


class ModelOptMeta(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    conversation_id: str
    output_file: Path


@dataclass(frozen=True)
class _Claim:
    """A request, and the meta file's contents that it was dumped for."""

    request_id: str
    meta: ModelOptMeta
    writer: UnitWriter


class ModelOptProtocol:
    def __init__(self, meta_file: Path, info: ServerInfo, logger: logging.Logger) -> None:
        self._meta_file, self._info, self._logger = meta_file, info, logger
        self._running: set[str] = set()
        self._just_finished: set[str] = set()
        self._last: _Claim | None = None

    def finish(self, request_ids: set[str]) -> None:
        self._just_finished = self._running & request_ids
        self._running -= request_ids

    def bind(self, request: NewRequest) -> Binding | None:
        if request.id in self._running:
            return None
        others = set(self._running)
        self._running.add(request.id)
        if not os.path.lexists(self._meta_file):
            return None
        try:
            meta = read_message(self._meta_file, ModelOptMeta)
            last = self._last
            # A queued request appears only as the one before it ends, yet the two overlapped.
            if last and last.meta == meta and last.request_id in others | self._just_finished:
                self._retract(last)
                raise ChannelError(_OVERLAP)
            if others:
                raise ChannelError(_OVERLAP)
            order = self._order(meta, request)
            if (order.root / order.files[0]).exists():
                raise ChannelError(f"{meta.output_file} exists already")
            writer = UnitWriter(order)
        except Exception as error:  # a client's file must never take the engine down
            self._logger.error("hsdump does not dump this request: %s", error)
            return None
        writer.receipt.add_done_callback(self._report)
        self._last = _Claim(request.id, meta, writer)
        return Binding(Attempt(writer, synchronous=True), 0)

    def _order(self, meta: ModelOptMeta, request: NewRequest) -> Order:
        ids = np.array(request.token_ids or [], np.int32)
        output = meta.output_file.absolute()
        return Order(
            root=output.parent,
            files=[output.name],
            format=ModelOpt.name,
            # This protocol carries no mask.
            conversations=[Conversation(0, meta.conversation_id, ids, np.ones(len(ids), np.uint8))],
            **asdict(StateSpec.of(self._info)),
        )

    def _retract(self, claim: _Claim) -> None:
        """Abort a dump that may belong to another request, and remove its file."""
        claim.writer.close(Fault(reason="overlap", detail=_OVERLAP))
        if claim.writer.receipt.result().bytes:
            claim.meta.output_file.unlink(missing_ok=True)

    def _report(self, done: Future[Receipt]) -> None:
        receipt = done.result()
        for fault in filter(None, [receipt.error, *receipt.faults.values()]):
            self._logger.error("hsdump did not dump a request: %s", fault.detail)
