"""Whatever the input and its history, every row has one status."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hsdump.prepare.plan import ledger
from hsdump.store.dump.status import STATUSES, describe, status
from support.plans import ROW_BYTES, Job, chat, tokens

IDS = st.sampled_from([None, None, 0, "0", "a", "A", "../a", "", "a\0b", "é"])
CONTENTS = st.sampled_from(
    [chat("x"), chat("y"), chat("z" * 200), chat(""), tokens(range(30)), tokens([1]), {}]
)
ROWS = st.builds(lambda row, name: row | {"id": name}, CONTENTS, IDS) | st.just("{broken")


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(inputs=st.lists(st.lists(ROWS, max_size=20), min_size=1, max_size=3), random=st.randoms())
def test_statuses_add_up(weightless_model, tmp_path_factory, inputs, random):
    job = Job(weightless_model, tmp_path_factory.mktemp("job"))
    known, committed, dumped, failed = [], 0, set(), set()
    for rows in [*inputs, random.sample(inputs[-1], len(inputs[-1]))]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ledger, "ROWS_PER_GROUP", 4)
            flags = {"max_seq_len": 100, "shard_size": 40 * ROW_BYTES}
            plan = job.plan(rows, keep_removed=random.random() < 0.3, **flags)
        conversations = [(c.index, c.id, c.input_ids.tolist()) for c in job.conversations()]
        assert conversations[: len(known)] == known
        known = conversations
        names = [name for _, name, _ in known]
        assert [index for index, _, _ in known] == list(range(len(known)))
        live = {name: index for index, name, _ in known if not plan.removed[index]}
        assert len(live) == (~plan.removed).sum()
        assert plan.catalog()["id"].to_pylist() == names
        for unit in range(committed, random.randint(committed, len(plan.units))):
            failing = [c.index for c in plan.read_unit(unit) if random.random() < 0.3]
            job.commit(unit, failing)
            failed |= set(failing)
            dumped |= {c.index for c in plan.read_unit(unit)} - failed
            committed += 1

        now, lines = status(job.root), job.rows()
        assert now.rows == len(lines) == len(rows) + now.absent
        assert [line["row"] for line in lines[: len(rows)]] == list(range(len(rows)))
        counts = Counter({name: getattr(now, name) for name in STATUSES})
        assert counts == Counter(line["status"] for line in lines)
        assert Counter(line["reason"] for line in lines if line["reason"]) == {
            reason: tally.count for each in now.reasons.values() for reason, tally in each.items()
        }
        assert now.tokens == sum(len(ids) for i, _, ids in known if i in dumped & {*live.values()})
        listed = [line["conversation_id"] for line in lines if line["conversation_id"] is not None]
        changed = {line["id"] for line in lines if line["reason"] == "changed"}
        assert len(listed) == len(set(listed)) and set(listed) | changed == set(live)
        for line in lines:
            assert (line["status"] == "dumped") == (live.get(line["conversation_id"]) in dumped)
            assert (line["status"] == "failed") == (live.get(line["conversation_id"]) in failed)


def test_the_summary_names_failures_and_what_the_template_did(job):
    job.plan([chat("a"), chat("b" * 200), chat("c")], max_seq_len=100, on_too_long="truncate")
    job.commit(0, failing=[2])
    summary = describe(status(job.root)).splitlines()
    assert summary[:3] == [
        "3 rows: 2 dumped, 0 pending, 0 skipped, 0 invalid, 1 failed",
        f"  1 failed, refused. First at {job.input} row 2: the server said no",
        f"  In 1 row: cut to --max-seq-len. First at {job.input} row 1",
    ]
