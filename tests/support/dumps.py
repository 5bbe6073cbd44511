"""Small dumps of a tiny model, and ways to spoil them."""

import atexit
import functools
import itertools
import json
import shutil
import struct
import tempfile
import zlib
from pathlib import Path

import torch

import hsdump
from hsdump.dataset.states import StateReader
from hsdump.store.dump.folder import Dump
from hsdump.store.dump.plan import Plan
from hsdump.store.formats.base import Place
from hsdump.store.writer.order import Order
from hsdump.store.writer.writer import UnitWriter
from hsdump.training.export.card import finish_dump
from support.data import random_tokens, token_rows, write_jsonl
from support.models import tiny_model

ROWS = token_rows(9, prefix=random_tokens(10))  # three or four to a unit


def dump_rows(root, rows=ROWS, **flags):
    """Dump these rows, or resume that dump."""
    flags = {"model": tiny_model(), "shard_size": 130_000, "engine": "transformers"} | flags
    input_file = write_jsonl(root.with_name(root.name + ".jsonl"), rows)
    return hsdump.run(hsdump.RunConfig(input_file=input_file, output_dir=root, **flags))


def first_file(root):
    """The file with the first conversation of unit 0."""
    dump = Dump(root)
    if dump.settings.format == "shards":
        return dump.format.commit_path(0)
    conversation = Plan(root).read_unit(0)[0]
    return dump.format.path(Place(0, conversation.index, conversation.id))


def flip_bit(path, offset, bit=0):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1 << bit]))


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


def edit_tensors(path, edit):
    """Apply `edit(tensors)` and save with checksums that hold, as a faulty writer would."""
    if path.suffix != ".safetensors":
        tensors = torch.load(path, weights_only=True)
        edit(tensors)
        torch.save(tensors, path)
        return
    from safetensors.torch import load, save_file

    data = path.read_bytes()
    header = json.loads(data[8 : 8 + struct.unpack("<Q", data[:8])[0]])
    facts, tensors = json.loads(header["__metadata__"]["hsdump"]), load(data)
    edit(tensors)
    for name, rows in list(tensors.items()):
        if f"{name}_crc32" in tensors:
            spans = itertools.pairwise(tensors["segment_offsets"].tolist())
            tensors[f"{name}_crc32"] = torch.tensor([_crc32(rows[a:b]) for a, b in spans])
    facts["crc32"] = {name: _crc32(tensor) for name, tensor in tensors.items()}
    save_file(tensors, path, {"hsdump": json.dumps(facts)})


def _crc32(tensor):
    return zlib.crc32(tensor.contiguous().view(torch.uint8).numpy().tobytes())


def miswrite(source, root, change, **settings):
    """A sound dump whose states are `change(slots, conversation)` of the source's.

    `settings` replace those in dump.json, so that it can claim layers that it does not hold.
    """
    reader, plan = StateReader(Dump(source)), Plan(source)
    reader.dump.settings.model_copy(update=settings).claim(root)
    plan.copy_to(root)
    shutil.copy(source / "engine.json", root)
    dump = Dump(root)
    for unit in range(len(plan.units)):
        conversations = plan.read_unit(unit)
        writer = UnitWriter(
            Order.for_pass(dump.format, unit, 0, conversations, reader.norm(), False)
        )
        for position, conversation in enumerate(conversations):
            slots = reader.slots(unit, conversation)
            writer.add(position, slots | change(slots, conversation))
        writer.close()
        dump.format.finish_pass(unit, 0, conversations)
    finish_dump(root)
    return root


@functools.cache
def shared_dump(format="shards", **flags):
    """A dump of ROWS, made once per process. Do not change it: take `copy_dump`."""
    folder = Path(tempfile.mkdtemp(prefix="dump-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    flags = {"layers": "final"} | flags if format == "eagle" else flags
    assert dump_rows(folder / "dump", format=format, **flags).complete
    return folder / "dump"


def copy_dump(folder, format="shards", **flags):
    return Path(shutil.copytree(shared_dump(format, **flags), folder / "dump"))
