"""States that are hard to store, and their way through a codec."""

import numpy as np
import torch
from hypothesis import strategies as st

from hsdump.common.dtypes import ELEMENTS
from hsdump.store.codecs import CODECS
from hsdump.store.formats.shards import Shards
from hsdump.store.states.layout import StateSpec
from hsdump.store.writer.packing import pack_on_host

WORST_STATE_FACTOR = 4  # a codec states its mean loss


def hard_states(count, num_slots, width, seed):
    """bf16 of many sizes: ordinary, with huge channels, with an offset, constant, and zero."""
    generator = torch.Generator().manual_seed(seed)
    states = torch.randn(count, num_slots, width, generator=generator)
    kinds = torch.randint(7, (count, num_slots), generator=generator)
    huge = torch.randint(width, (3,), generator=generator)
    states[..., huge] *= torch.where(kinds == 1, 1000, 1)[..., None]
    states[kinds == 2] += 5
    states[kinds == 3] = -1
    states[kinds == 4] = 0
    sizes = torch.rand(count, num_slots, 1, generator=generator) * 4 - 3
    return (states * 10**sizes).bfloat16()


@st.composite
def any_states(draw):
    """Of any length and width, and whether their last slot is final."""
    count, num_layers = draw(st.integers(1, 40)), draw(st.integers(0, 3))
    width = draw(st.integers(1, 300) | st.sampled_from([64, 576, 2880, 7168]))
    final = draw(st.booleans()) or not num_layers
    return hard_states(count, num_layers + final, width, draw(st.integers(0, 999))), final


def round_trip(name, states, final=True, device="cpu"):
    """Encode and decode [T, S, H] where they are and on `device`. The last slot may be final."""
    count, num_slots, width = states.shape
    layout = Shards.layout(StateSpec(tuple(range(num_slots - final)), final, name, width))
    packed = pack_on_host(layout, dict(zip(layout.slots, states.unbind(1), strict=True)))
    parts = [
        torch.from_numpy(np.array(data))
        .view(ELEMENTS[tensor.part.element].dtype)
        .view(count, *tensor.part.row_shape)
        .to(device)
        for tensor, data in zip(layout.tensors, packed.tensors(0, count).values(), strict=True)
    ]
    return layout.codec.decode(parts, width)


def assert_within_loss(found, wanted, name):
    """By distance and not by cosine, so that a wrong size fails too, and zeros must stay zeros."""
    assert found.shape == wanted.shape
    most = (2 * WORST_STATE_FACTOR * CODECS[name].cosine_loss) ** 0.5 + 2**-11
    found, wanted = found.cpu().double(), wanted.cpu().double()
    slack = 2**-24 * (name == "fp16") * wanted.any(-1) * wanted.shape[-1]  # its smallest step
    assert ((found - wanted).norm(dim=-1) <= most * wanted.norm(dim=-1) + slack).all()
