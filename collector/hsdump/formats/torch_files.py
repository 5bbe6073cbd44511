"""Reading the trainers' files, one for each conversation, whoever wrote them."""

import gzip
import io
import mmap
import pickle
from pathlib import Path
from typing import Any

import torch

from hsdump.config import Format
from hsdump.core.errors import DamagedError, UsageError
from hsdump.files.safetensors_reader import TensorFile
from hsdump.states.layout import POST, make_layout
from hsdump.states.norm import FinalNorm
from hsdump.states.stored import MismatchError, Stored, dequantize


def read_speculators_file(path: Path, norm: FinalNorm | None) -> Stored:
    file = TensorFile(path)
    states = file.read("hidden_states")
    dtype = states.dtype
    if states.ndim != 3 or not states.numel():
        raise DamagedError(f"{path} has states {list(states.shape)}, not [tokens, layers, width]")
    if dtype == torch.float8_e4m3fn:
        states = dequantize(path, states, file.read("hidden_states_scales"))
    ids = file.read("token_ids")
    return Stored(path, None, ids, None, dtype, states[:, :-1], states[:, -1], None, norm)


def read_torch_file(path: Path, format: Format, hidden_size: int | None) -> Stored:
    """`hidden_size` is needed only for a file without a final state."""
    document = load_torch_file(path)
    planes = make_layout(format, (0,), True, "bf16", 0).planes  # only for the format's keys
    keys = {plane.slots == (POST,): plane.name for plane in planes}
    aux, last = (_states(path, document, keys.get(is_last)) for is_last in (False, True))
    ids, mask = (_tensor(path, document, key, 1) for key in ("input_ids", "loss_mask"))
    if last is not None:
        hidden_size = last.shape[1]
        aux = last[:, :0] if aux is None else aux
    if aux is None or ids is None:
        lacking = "input_ids" if ids is None else planes[0].name
        raise DamagedError(f"{path} has no {lacking!r}, which {format} needs")
    if hidden_size is None:
        raise UsageError(
            f"{path} has no final state, so the width of a layer is unknown "
            "(`hsdump verify` takes it from --model)"
        )
    if not hidden_size or aux.shape[1] % hidden_size:
        kind = MismatchError if last is None else DamagedError
        raise kind(f"{path} has aux states {aux.shape[1]} wide, in layers of {hidden_size}")
    aux = aux.reshape(len(aux), aux.shape[1] // hidden_size, hidden_size)
    pre, post = (last, None) if document.get("hidden_states_prenorm") is True else (None, last)
    name = document.get("conversation_id")
    name = str(name) if isinstance(name, str | int) else None
    return Stored(path, name, ids, mask, aux.dtype, aux, pre, post)


def load_torch_file(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        magic = file.read(2)
    try:
        source = io.BytesIO(gzip.decompress(path.read_bytes())) if magic == b"\x1f\x8b" else path
        with torch.serialization.set_default_mmap_options(mmap.MAP_PRIVATE):
            document = torch.load(source, "cpu", weights_only=True, mmap=magic == b"PK")
    except pickle.UnpicklingError:
        raise DamagedError(f"{path} is damaged, or holds more than tensors and text") from None
    except Exception:  # torch's zip reader and unpickler raise many kinds
        raise DamagedError(f"{path} is cut short or damaged: torch cannot load it") from None
    if not isinstance(document, dict):
        raise DamagedError(f"{path} holds a {type(document).__name__}, not a conversation")
    return document


def _states(path: Path, document: dict[str, Any], key: str | None) -> torch.Tensor | None:
    states = _tensor(path, document, key, 2)
    if states is not None and not states.is_floating_point():
        raise DamagedError(f"{path} has {key!r} of {states.dtype}")
    return states


def _tensor(
    path: Path, document: dict[str, Any], key: str | None, ndim: int
) -> torch.Tensor | None:
    """The tensor without its batch axis, if it has one."""
    value = document.get(key) if key else None
    if value is None:
        return None
    if not isinstance(value, torch.Tensor):
        raise DamagedError(f"{path} has a {type(value).__name__} as {key!r}, not a tensor")
    if value.ndim == ndim + 1 and len(value) == 1:
        value = value[0]
    if value.ndim != ndim:
        raise DamagedError(f"{path} has {key!r} of shape {list(value.shape)}")
    return value.detach()
