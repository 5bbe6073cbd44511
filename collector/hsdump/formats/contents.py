"""What goes into each file of an order, besides the rows that the engine supplies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hsdump.capture.order import Order
from hsdump.dump.settings import FORMAT_VERSION
from hsdump.files.container import Container, TensorSpec
from hsdump.files.safetensors_writer import SafetensorsFile
from hsdump.files.torch_writer import TorchFile
from hsdump.states.conversation import Conversation, Ranges
from hsdump.states.layout import Layout


@dataclass(frozen=True)
class Contents:
    container: Container
    # The small tensors, which are written last. fp8's scales are filled in as their rows come:
    # a buffered write among the direct ones would hold those up.
    held: dict[str, np.ndarray]


def shard_contents(order: Order, ranges: Sequence[Ranges], num_rows: int) -> Contents:
    conversations, norm = order.conversations, order.norm
    ids = [conversation.id.encode() for conversation in conversations]
    held = {
        "conversation_index": np.array([c.index for c in conversations], np.int64),
        "id_offsets": _offsets(ids),
        "token_offsets": _offsets(conversations),
        "range_offsets": _offsets(ranges),
        "ranges": np.array([span for spans in ranges for span in spans], np.int64),
        "input_ids": np.concatenate([c.input_ids for c in conversations], dtype=np.int32),
    }
    facts = _facts(order.layout)
    if norm:
        facts["norm"] = {"kind": norm.kind, "eps": norm.eps}
        held["norm_weight"] = norm.weight
        if norm.bias is not None:
            held["norm_bias"] = norm.bias
    held["loss_mask"] = np.concatenate([c.loss_mask for c in conversations]).astype(np.uint8)
    held["id_bytes"] = np.frombuffer(b"".join(ids), np.uint8)
    held |= _scales(order.layout, num_rows)
    return Contents(SafetensorsFile(_specs(order.layout, num_rows, held), facts), held)


def conversation_contents(order: Order, conversation: Conversation) -> Contents:
    layout, ids = order.layout, conversation.input_ids.astype(np.int64)
    if order.format == "speculators":
        held = {"token_ids": ids} | _scales(layout, len(ids))
        specs = _specs(layout, len(ids), held)
        return Contents(SafetensorsFile(specs, _facts(layout)), held)
    held = {"input_ids": ids, "loss_mask": conversation.loss_mask.astype(np.int64)}
    texts = {"conversation_id": conversation.id}
    return Contents(TorchFile(_specs(layout, len(ids), held), texts), held)


def _facts(layout: Layout) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, "slots": layout.slots}


def _scales(layout: Layout, num_rows: int) -> dict[str, np.ndarray]:
    name = layout.scales_name
    return {name: np.zeros((num_rows, len(layout.slots), 1), np.float32)} if name else {}


def _specs(layout: Layout, num_rows: int, held: dict[str, np.ndarray]) -> dict[str, TensorSpec]:
    specs = {
        plane.name: TensorSpec(layout.dtype, plane.shape(num_rows, layout.hidden_size))
        for plane in layout.planes
    }
    for name, array in held.items():
        specs[name] = TensorSpec(array.dtype.name.replace("float", "fp"), array.shape)
    width = {"int64": 8, "int32": 4, "fp32": 4}
    planes = {plane.name for plane in layout.planes}
    # States first, on the page after the header; then by element size, which keeps all aligned.
    return dict(
        sorted(specs.items(), key=lambda s: (s[0] not in planes, -width.get(s[1].dtype, 1)))
    )


def _offsets(items: Sequence[Any]) -> np.ndarray:
    return np.cumsum([0, *map(len, items)], dtype=np.int64)
