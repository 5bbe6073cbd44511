"""What a feed and its clients agree on. docs/feed.md describes it for other clients."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import xxhash
from pydantic import BaseModel

from hsdump.common.wire import Int32Array, Uint8Array
from hsdump.store.dump.engine_record import EngineRecord
from hsdump.store.dump.image_setup import ImageSetup
from hsdump.store.dump.settings import DumpSettings
from hsdump.store.formats import FORMATS
from hsdump.store.states.conversation import ImagePrompt
from hsdump.store.states.layout import Layout
from hsdump.store.states.stored import Encoded

INFO_ROUTE, STATES_ROUTE = "/v1/feed", "/v1/states"
IDENTITY_HEADER = "X-Feed-Identity"  # the `identity` that the client has checked
# With this header, the body begins with so many pairs of a first position and a count, as tokens
# are written. The reply then has the rows of only those positions.
RUNS_HEADER = "X-Num-Runs"
TOKEN_TYPE = np.dtype("<i4")
IMAGE_REQUEST_TYPE = "application/vnd.hsdump.images+json"


class ImageRequest(BaseModel):
    """The body of a request for a conversation with images."""

    input_ids: Int32Array
    prompt: ImagePrompt
    files: dict[str, Uint8Array] = {}  # by hash


class FeedInfo(BaseModel):
    """What a feed serves, described by the records that a dump of its states would have."""

    settings: DumpSettings
    engine: EngineRecord
    tokenizer: str | None  # its hash
    images: ImageSetup | None = None  # None if it takes none
    needs_pixels: bool = False  # a dump's feed finds states by the images' hashes

    @cached_property
    def identity(self) -> str:
        """A hash that changes only if a restart changes the states or their encoding."""
        facts = self.model_dump_json(exclude={"engine": {"engine", "proofs"}})
        return xxhash.xxh3_64_hexdigest(facts.encode())

    @cached_property
    def layout(self) -> Layout:
        """The tensors of a reply, which has all rows of the first, then of the next."""
        format = FORMATS[self.settings.format]
        return format.layout(self.settings.spec, self.engine.norm is not None)

    def parse(
        self,
        input_ids: np.ndarray,
        tensors: Sequence[torch.Tensor],
        position_ids: np.ndarray | None = None,
    ) -> Encoded:
        """Read a reply, given the bytes of each of the layout's tensors. It has no id or mask."""
        layout, ids = self.layout, torch.from_numpy(input_ids)
        pairs = zip(layout.tensors, tensors, strict=True)
        num_rows = len(ids if position_ids is None else position_ids)
        parts = [tensor.part.view(data, num_rows) for tensor, data in pairs]
        if len(layout.planes) > 1:  # only a plain codec, which has one part, is stored so
            parts = [torch.cat(parts, dim=1)]
        encoding = layout.codec.name, parts, layout.hidden_size, layout.slots
        return Encoded(Path("feed"), None, ids, None, *encoding, self.engine.norm, position_ids)
