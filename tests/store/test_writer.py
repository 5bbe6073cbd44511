"""Whatever the conversations, and in whatever pieces their rows arrive, they read back exactly."""

import os
import tempfile
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hsdump
from hsdump.jobs.send.folder import Names
from hsdump.store.containers.container import TensorSpec
from hsdump.store.containers.torch_writer import TorchFile
from hsdump.store.dump.folder import Dump
from hsdump.store.formats.per_conversation import file_stem
from hsdump.store.formats.shards import Shards
from hsdump.store.states.layout import StateSpec
from hsdump.store.writer.order import Order
from hsdump.store.writer.packing import pack_on_host
from hsdump.store.writer.writer import UnitWriter
from support.data import write_jsonl
from support.models import tiny_model
from support.plans import make_plan

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=40)
# Few kinds of block, so twins, prefixes and nested prefixes are the rule.
TOKENS = st.lists(
    st.sampled_from([(40,) * 11, (41,) * 12, (40,) * 11 + (42,)]), min_size=1, max_size=4
)


def states_of(ids, slot):
    """Like a causal model's, they depend on the whole prefix and on nothing after it."""
    rows, state = [], sum(slot.encode())
    for token in ids:
        state = (state * 31 + int(token)) % 65521
        rows.append([state % 251 + 1, state // 251] * 64)
    return torch.tensor(rows).bfloat16()


@SEEDED
@given(
    blocks=st.lists(TOKENS, min_size=1, max_size=10),
    format=st.sampled_from(["shards", "shards", "modelopt"]),
    shard_size=st.sampled_from([1, 60_000, 10**9]),
    rng=st.randoms(use_true_random=False),
)
def test_any_conversations_read_back_exactly(blocks, format, shard_size, rng):
    rows = []
    for parts in blocks:
        ids = [token for part in parts for token in part]
        untrained = rng.randrange(len(ids))
        rows.append({"input_ids": ids, "loss_mask": [0] * untrained + [1] * (len(ids) - untrained)})
    with tempfile.TemporaryDirectory() as name:
        root, rows_file = Path(name, "dump"), write_jsonl(Path(name, "rows.jsonl"), rows)
        options = {"model": tiny_model(), "format": format, "shard_size": shard_size}
        plan = make_plan(hsdump.RunConfig(input_file=rows_file, output_dir=root, **options))
        dump, stored = Dump(root), 0
        for unit in range(len(plan.units)):
            conversations = plan.read_unit(unit)
            order = Order.for_pass(dump.format, unit, 0, conversations, None, share_prefixes=True)
            stored += write_in_random_pieces(UnitWriter(order), rng)
            dump.format.finish_pass(unit, 0, conversations)

        assert stored == plan.units.num_stored_rows.sum()
        if format == "shards" and len(plan.units) == 1:
            ids = [row["input_ids"] for row in rows]
            assert stored == len({tuple(i[: n + 1]) for i in ids for n in range(len(i))})
        for item, row in zip(hsdump.open(root), rows, strict=True):
            assert {key: item[key].tolist() for key in row} == row
            assert torch.equal(item["hidden_states"], states_of(row["input_ids"], "post"))
            assert torch.equal(item["aux_hidden_states"][:, 1], states_of(row["input_ids"], "4"))


def write_in_random_pieces(writer, rng):
    """Chunks of all conversations, shuffled, and some computed twice as after a preemption."""
    order, chunks = writer.order, []
    for position, conversation in enumerate(order.conversations):
        size = rng.randint(1, len(conversation))
        starts = range(0, len(conversation), size)
        chunks += [(position, at, min(size, len(conversation) - at)) for at in starts]
    chunks += rng.sample(chunks, len(chunks) // 3)
    rng.shuffle(chunks)
    pieces = [piece for chunk in chunks for piece in writer.claim(*chunk, most=7)]
    rng.shuffle(pieces)
    whole = [
        pack_on_host(order.layout, {s: states_of(c.input_ids, s) for s in order.layout.slots})
        for c in order.conversations
    ]
    for piece in pieces:
        assert not writer.receipt.done()
        writer.write(piece, whole[piece.position], piece.first_token)
    receipt = writer.receipt.result(0)
    assert (receipt.error, receipt.faults) == (None, {})
    return sum(piece.count for piece in pieces)


HOSTILE = ["..", ".", "", "a/b", "a_b", "A_b", "../x", "/etc", "é", "e\u0301", "É", "x" * 300, "\0"]
IDS = st.lists(
    st.sampled_from(HOSTILE) | st.text(max_size=4) | st.text("aA./~", max_size=3), unique=True
)


@settings(SEEDED, max_examples=200)
@given(IDS)
def test_no_id_leaves_its_folder_or_collides_even_ignoring_case(ids):
    taken = Names([])
    for names in ([file_stem(i) + ".pt" for i in ids], [taken.take(i) for i in ids]):
        assert len({unicodedata.normalize("NFD", name).casefold() for name in names}) == len(ids)
        for name in names:
            assert os.path.basename(name) == name and "\0" not in name and len(name.encode()) <= 255


def test_fp8_keeps_small_channels_beside_an_outlier():
    torch.manual_seed(0)
    states = torch.randn(4, 256).bfloat16()
    states[0, 7] = 25_856
    rows = pack_on_host(Shards.layout(StateSpec((1,), False, "fp8", 256)), {"1": states})
    stored = {name: torch.from_numpy(np.array(data)) for name, data in rows.tensors(0, 4).items()}
    back = stored["states"].view(torch.float8_e4m3fn).float() * stored["states_scales"].view(
        torch.float32
    )
    assert back[0, 7].item() == pytest.approx(25_856)
    assert torch.cosine_similarity(back[:, 8:], states[:, 8:].float()).min() > 0.998


def test_a_pt_file_beyond_4_gib_loads(tmp_path):
    specs = {"big": TensorSpec("bf16", (1 << 20, 2304)), "ids": TensorSpec("int64", (2,))}
    container = TorchFile(specs, {"conversation_id": "c"})
    ids = (container.offsets["ids"], np.array([7, 9]).tobytes())
    with (tmp_path / "c.pt").open("wb") as file:  # sparse
        for offset, data in [*container.framing({"big": 0, "ids": 0}), ids]:
            os.pwrite(file.fileno(), data, offset)
    loaded = torch.load(tmp_path / "c.pt", weights_only=True, mmap=True)
    assert (loaded["big"].shape, loaded["ids"].tolist()) == ((1 << 20, 2304), [7, 9])
    assert zipfile.ZipFile(tmp_path / "c.pt").getinfo("archive/data/0").file_size > 1 << 32
