"""speculators' online mode: each request gets a file, which the trainer loads and deletes."""

import asyncio
import contextlib
import time
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from hsdump.common.dtypes import ELEMENTS
from hsdump.engines.vllm.channel import new_key
from hsdump.jobs.feed.cache import Lease
from hsdump.jobs.feed.producer import Producer
from hsdump.jobs.feed.request import Request
from hsdump.store.containers.container import PAGE
from hsdump.store.containers.mapping import fresh_tensor, read_into

SWEEP_SECONDS = 0.05
ABANDONED_SECONDS = 60  # a live trainer loads its file at once


class OnlineFiles:
    """Writes these files. Each counts against the cache's memory until it is deleted."""

    def __init__(self, producer: Producer) -> None:
        self._producer = producer
        self._files: dict[Path, tuple[int, float]] = {}  # their bytes, and when they were made
        self.num_swept = 0

    def size_of(self, num_tokens: int) -> int:
        settings = self._producer.settings
        element = ELEMENTS[settings.spec.codec.decoded]
        row_bytes = (len(settings.layers) + 1) * settings.hidden_size * element.size
        return 2 * PAGE + num_tokens * (row_bytes + 8)

    async def write(self, input_ids: np.ndarray) -> Path:
        size = self.size_of(len(input_ids))
        path = self._producer.cache.folder / f"{new_key()}.safetensors"
        async with self._producer.states(Request.of(input_ids), size) as lease:
            saving = asyncio.ensure_future(asyncio.to_thread(self._save, lease, input_ids, path))
            # Track the file even if the caller leaves, since the thread still writes it.
            saving.add_done_callback(lambda _: self._files.update({path: (size, time.monotonic())}))
            await asyncio.shield(saving)
        return path

    async def sweep_forever(self) -> None:
        """Release the memory of deleted files, and delete those that no trainer has loaded."""
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            for path, (size, made_at) in list(self._files.items()):
                if time.monotonic() - made_at > ABANDONED_SECONDS:
                    with contextlib.suppress(FileNotFoundError):
                        path.unlink()
                        self.num_swept += 1
                if not path.exists():
                    del self._files[path]
                    self._producer.cache.release(size)

    def _save(self, lease: Lease, input_ids: np.ndarray, path: Path) -> None:
        info, tensors = self._producer.info, []
        for tensor in info.layout.tensors:
            width = tensor.part.row_bytes
            data = fresh_tensor([len(input_ids) * width], torch.uint8)
            tensors.append(data)
            for segment, count in lease.pieces:
                with segment.path.open("rb", buffering=0) as file:
                    rows = data[segment.start * width :][: count * width]
                    read_into(file.fileno(), segment.offsets[tensor.name], rows)
        stored = info.parse(input_ids, tensors).decoded()
        assert stored.pre is not None
        states = torch.cat([stored.aux, stored.pre[:, None]], dim=1)
        save_file({"token_ids": stored.input_ids.long(), "hidden_states": states}, path)
