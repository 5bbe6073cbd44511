import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hsdump.prepare.plan.part_files import UNITS_PER_FILE
from hsdump.prepare.plan.units import MAX_CONVERSATIONS, pack, sort_on_disk
from hsdump.store.dump.status import describe, status
from hsdump.store.states.conversation import Conversation, assign_rows
from support.plans import ROW_BYTES, tokens


def conversations_of(sequences):
    return [
        Conversation(index, str(index), np.array(ids, np.int32), np.array(ids).astype(np.uint8) % 2)
        for index, ids in enumerate(sequences)
    ]


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(
    sequences=st.lists(st.lists(st.sampled_from([1, 255, 256]), min_size=1, max_size=12)),
    most_rows=st.integers(1, 40),
    share=st.booleans(),
)
def test_units_hold_every_conversation_and_the_rows_that_the_writer_stores(
    tmp_path_factory, sequences, most_rows, share
):
    ordered = conversations_of(sequences)
    if share:
        before = {(c.index, c.id, c.token_hash) for c in ordered}
        ranked, folder = [(0, c) for c in ordered], tmp_path_factory.getbasetemp()
        ordered = list(sort_on_disk(ranked, folder, run_bytes=1200, chunk_bytes=400))
        assert [c.input_ids.tolist() for c in ordered] == sorted(sequences)
        assert {(c.index, c.id, c.token_hash) for c in ordered} == before
    units = list(pack(ordered, most_rows, share))
    assert [c for unit in units for c in unit.conversations] == ordered
    for unit in units:
        conversations = unit.conversations
        assert unit.num_stored_rows == assign_rows(conversations, share)[1]
        assert unit.num_stored_rows <= most_rows or len(unit.conversations) == 1
        if share:  # a row for each distinct prefix, which is the least possible
            every = [tuple(c.input_ids) for c in conversations]
            prefixes = {ids[:end] for ids in every for end in range(1, len(ids) + 1)}
            assert unit.num_stored_rows == len(prefixes)


def test_a_unit_ends_between_families_when_that_is_near_its_end():
    families = [[family] * 10 + [10 + own] * 10 for family in (1, 2) for own in range(7)]
    units = pack(conversations_of(families), 100, share=True)
    assert [(len(unit.conversations), unit.num_stored_rows) for unit in units] == [(7, 80), (7, 80)]


@pytest.mark.parametrize(("most_rows", "most"), [(20, 16), (10**6, MAX_CONVERSATIONS)])
def test_copies_of_one_conversation_do_not_make_an_endless_unit(most_rows, most):
    units = pack(conversations_of([range(20)] * 5000), most_rows, share=True)
    assert max(len(unit.conversations) for unit in units) == most


@pytest.fixture
def shuffled_families():
    rows = [tokens([family] * 200 + [10 + own] * 20) for family in range(8) for own in range(10)]
    random.Random(0).shuffle(rows)
    return rows


def test_shared_prefixes_meet_whatever_the_input_order(job, shuffled_families):
    plan = job.plan(shuffled_families, shard_size=400 * ROW_BYTES)
    assert plan.units.num_stored_rows.tolist() == [400] * 8
    assert "Shared prefixes save 81.8%" in describe(status(job.root))
    assert [c.input_ids.tolist() for c in job.conversations()] == [
        row["input_ids"] for row in shuffled_families
    ]
    unit_of = plan.catalog()["unit"].to_pylist()
    assert all(unit_of[c.index] == unit for unit in range(8) for c in plan.read_unit(unit))


def test_units_go_on_in_a_second_token_file(job):
    rows = [tokens([1 + n // 100, 1 + n % 100] * 6) for n in range(UNITS_PER_FILE + 2)]
    plan = job.plan(rows, shard_size=12 * ROW_BYTES)
    for unit in range(UNITS_PER_FILE - 1, UNITS_PER_FILE + 2):
        assert [c.input_ids.tolist() for c in plan.read_unit(unit)] == [rows[unit]["input_ids"]]


@pytest.mark.parametrize("flags", [{"format": "modelopt"}, {"no_shared_prefixes": True}])
def test_without_sharing_the_input_order_is_kept(job, shuffled_families, flags):
    plan = job.plan(shuffled_families, shard_size=2200 * ROW_BYTES, **flags)
    assert [c.index for unit in range(8) for c in plan.read_unit(unit)] == list(range(80))
    assert plan.units.num_stored_rows.tolist() == [2200] * 8
    assert not plan.units.shared_prefixes.any()
