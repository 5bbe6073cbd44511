"""speculators' own online mode: a file for each request, which the trainer loads and deletes."""

import asyncio
import contextlib
import time
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from hsdump.common.dtypes import ELEMENTS
from hsdump.engines.vllm.channel import new_key
from hsdump.jobs.feed.request import Request
from hsdump.jobs.feed.store import Lease
from hsdump.jobs.feed.supply import Supply
from hsdump.store.containers.container import PAGE
from hsdump.store.containers.mapping import fresh_tensor, read_into

SWEEP_SECONDS = 0.05
ABANDONED_SECONDS = 60  # a live trainer loads its file at once


class Handover:
    """Its files count against the store's memory until they are gone."""

    def __init__(self, supply: Supply) -> None:
        self._supply = supply
        self._files: dict[Path, tuple[int, float]] = {}  # their bytes, and when they were made
        self.num_swept = 0

    def size_of(self, num_tokens: int) -> int:
        settings = self._supply.settings
        element = ELEMENTS[settings.spec.codec.decoded]
        row_bytes = (len(settings.layers) + 1) * settings.hidden_size * element.size
        return 2 * PAGE + num_tokens * (row_bytes + 8)

    async def write(self, input_ids: np.ndarray) -> Path:
        size = self.size_of(len(input_ids))
        path = self._supply.store.folder / f"{new_key()}.safetensors"
        async with self._supply.states(Request.of(input_ids), size) as lease:
            saving = asyncio.ensure_future(asyncio.to_thread(self._save, lease, input_ids, path))
            # Also if the caller leaves meanwhile, which does not stop the thread.
            saving.add_done_callback(lambda _: self._files.update({path: (size, time.monotonic())}))
            await asyncio.shield(saving)
        return path

    async def sweep_for_ever(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            for path, (size, made_at) in list(self._files.items()):
                if time.monotonic() - made_at > ABANDONED_SECONDS:
                    with contextlib.suppress(FileNotFoundError):
                        path.unlink()
                        self.num_swept += 1
                if not path.exists():
                    del self._files[path]
                    self._supply.store.release(size)

    def _save(self, lease: Lease, input_ids: np.ndarray, path: Path) -> None:
        info, tensors = self._supply.info, []
        for tensor in info.layout.tensors:
            width = tensor.part.row_bytes
            tensors.append(data := fresh_tensor([len(input_ids) * width], torch.uint8))
            for segment, count in lease.pieces:
                with segment.path.open("rb", buffering=0) as file:
                    rows = data[segment.start * width :][: count * width]
                    read_into(file.fileno(), segment.offsets[tensor.name], rows)
        stored = info.decode(input_ids, tensors)
        assert stored.pre is not None
        states = torch.cat([stored.aux, stored.pre[:, None]], dim=1)
        save_file({"token_ids": stored.input_ids.long(), "hidden_states": states}, path)
