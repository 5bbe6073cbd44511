"""What a plan makes of rows that leave their input, and of ids that two inputs share."""

import random
import shutil

import pytest

from hsdump.common.errors import UsageError
from hsdump.prepare.plan.showing import planned_conversations
from hsdump.store.dump.plan import Plan
from hsdump.store.dump.status import describe, status
from support.data import write_jsonl
from support.plans import ask, chat, tokens

A, B, C, D = (chat(name, id=name) for name in "abcd")


def used(job):
    """The ids of the conversations that may be dumped and read."""
    return [each.conversation.id for each in planned_conversations(Plan(job.root))]


def numbered(name, count=3, first=0):
    return [chat(f"{name} {n}", id=n) for n in range(first, first + count)]


def test_a_removed_row_is_withdrawn_and_can_come_back_with_its_states(job, capsys):
    job.plan([A, B, chat("no id"), C])
    job.commit(0, failing=[1])
    whole = status(job.root)
    job.plan([C])
    now = status(job.root)
    assert used(job) == ["c"] and job.rows("id", "status") == [("c", "dumped")]
    assert (now.rows, now.dumped, now.failed, now.removed) == (1, 1, 0, 3)
    assert now.tokens == now.planned_tokens < whole.tokens and "no longer used: 3" in describe(now)
    assert "--keep-removed takes them back" in capsys.readouterr().err
    assert job.plan([A, B, chat("no id"), C]).num_conversations == 4
    assert status(job.root) == whole


EDITS = {
    "tokens": (tokens(range(1, 21), id="t"), None),
    "mask": (tokens(range(20), [0] + [1] * 19, id="t"), None),
    "now too short": (tokens(range(5), id="t"), "too_short"),
    "now marked": (tokens(range(20), id="t", label=False), "marked_untrained"),
}


@pytest.mark.parametrize(("edited", "reason"), EDITS.values(), ids=EDITS)
def test_an_edited_row_replaces_its_old_form_under_the_same_id(job, edited, reason):
    original = tokens(range(20), id="t")
    job.plan([original, A])
    job.commit(0)
    plan = job.plan([edited, A])
    assert job.rows("reason") == [(reason,), (None,)]
    assert plan.removed.nonzero()[0].tolist() == [0] and used(job) == ["t", "a"][bool(reason) :]
    plan = job.plan([original, A])
    assert job.rows("conversation_id", "status") == [("t", "dumped"), ("a", "dumped")]
    assert plan.removed.nonzero()[0].tolist() == ([] if reason else [2])


def test_keep_removed_keeps_the_planned_forms(job):
    job.plan([A, B, C, D])
    job.commit(0)
    job.plan([A, B, C])
    job.plan([A, chat("edited", id="b")], keep_removed=True)
    assert sorted(used(job)) == ["a", "b", "c", "d"]
    assert job.rows("id", "reason") == [("a", None), ("b", "changed"), ("c", None), ("d", None)]
    assert "not in the latest: 2 rows" in describe(status(job.root))
    job.plan()
    assert job.rows("id", "status") == [("a", "dumped"), ("b", "pending")]


def test_only_the_turns_after_an_edit_are_replaced(job):
    job.plan([ask("Q", "A", "My number?", "0100", id="r")], per_turn=True)
    plan = job.plan([ask("Q", "A", "My number?", "[redacted]", id="r")], per_turn=True)
    assert used(job) == ["r:t0", "r:t1"] and plan.removed.tolist() == [False, True, False]


def test_an_input_that_is_not_named_keeps_its_rows_until_it_is(job, tmp_path, monkeypatch):
    for season in ("spring", "autumn"):  # both are given as rows.jsonl
        (tmp_path / season).mkdir()
        monkeypatch.chdir(tmp_path / season)
        write_jsonl(tmp_path / season / "rows.jsonl", numbered(season, 2))
        job.plan(input_file="rows.jsonl")
    assert sorted(used(job)) == ["0", "1", "autumn/rows.jsonl:0", "autumn/rows.jsonl:1"]
    job.plan(input_file=write_jsonl(tmp_path / "spring/rows.jsonl", numbered("spring", 1)))
    assert sorted(used(job)) == ["0", "autumn/rows.jsonl:0", "autumn/rows.jsonl:1"]
    shutil.rmtree(tmp_path / "spring")
    assert not job.plan([D]).removed[0]


@pytest.mark.parametrize("name", ["data", "data/*.jsonl", "dat?", "**/[ab].jsonl"])
def test_a_file_that_leaves_its_folder_takes_its_rows_along(job, tmp_path, name):
    (data := tmp_path / "data").mkdir()
    files = [write_jsonl(data / f"{row['id']}.jsonl", [row]) for row in (A, B)]
    job.plan([C], input_file=[job.input, tmp_path / name])
    files[0].unlink()
    job.input.unlink()
    job.plan(input_file=tmp_path / name)
    assert used(job) == ["b", "c"]


def test_another_split_of_a_dataset_is_another_input(job, tmp_path):
    (data := tmp_path / "data").mkdir()
    write_jsonl(data / "train.jsonl", [A, B])
    write_jsonl(data / "validation.jsonl", [C])
    job.plan(input_file=data, dataset_split="train")
    job.plan(input_file=data, dataset_split="validation")
    write_jsonl(data / "train.jsonl", [B])
    job.plan(input_file=data, dataset_split="train")
    assert used(job) == ["b", "c"]


@pytest.mark.parametrize(
    ("name", "old_stays", "kept", "is_same_input"),
    [
        ("renamed.jsonl", False, [A, B, C], True),
        ("copy/rows.jsonl", True, [A, B, C], True),
        ("renamed.jsonl", True, [A, B, C], False),
        ("copy/rows.jsonl", False, [A], False),
    ],
)
def test_an_input_that_has_moved_is_known_by_most_of_its_rows(
    job, tmp_path, name, old_stays, kept, is_same_input
):
    job.plan([A, B, C, D])
    if not old_stays:
        job.input.unlink()
    (tmp_path / "copy").mkdir()
    job.plan(input_file=write_jsonl(tmp_path / name, kept))
    assert used(job) == list("abc" if is_same_input else "abcd")


@pytest.mark.parametrize("flags", [{"limit": 2}, {"sample": 10}], ids=str)
def test_rows_that_a_run_passes_over_are_withdrawn_only_if_they_are_gone(job, flags):
    rows = [chat(n, **{"id": n} if n % 2 else {}) for n in range(10)]
    job.plan(rows, **{} if "limit" in flags else flags)
    job.commit(0)
    more = [chat(f"new {n}") for n in range(200)]
    plan = job.plan([*more, *rows[:6], rows[7] | chat("edited"), *rows[8:]], **flags)
    assert plan.removed.nonzero()[0].tolist() == [6, 7] and status(job.root).absent > 0


def test_a_forgotten_column_flag_replaces_nothing(job):
    job.plan([A | {"own": "A better answer"}, B], response_column="own")
    job.commit(0)
    with pytest.raises(UsageError, match=r'(?s)has 1 conversations that.*--response-column: "own"'):
        job.plan()
    assert job.plan([B], response_column="own").removed.tolist() == [True, False]


def test_a_dropped_duplicate_keeps_the_conversation_of_its_removed_twin(job):
    twin = A | {"id": "twin"}
    job.plan([A, twin, B], drop_duplicates=True)
    job.plan([twin], drop_duplicates=True)
    assert used(job) == ["a"]
    job.plan([chat("edited", id="a"), twin, B], drop_duplicates=True)
    assert used(job) == ["a", "twin", "b"]


@pytest.mark.parametrize("flags", [{}, {"sample": 9}, {"per_turn": True}], ids=str)
def test_ids_that_clash_between_inputs_lose_no_row(job, tmp_path, flags):
    inputs = {
        "chat": numbered("chat"),
        "code": numbered("code", first=2),
        "copy": numbered("chat", 1),
    }
    inputs["code"].append(chat("again", id=2))
    files = [write_jsonl(tmp_path / f"{name}.jsonl", rows) for name, rows in inputs.items()]
    job.plan(input_file=files, **flags)
    names = [name.removesuffix(":t0") for name in used(job)]
    assert sorted(names) == [*"01234", "code.jsonl:2", "copy.jsonl:0"]
    assert [reason for (reason,) in job.rows("reason") if reason] == ["duplicate_id"]


def test_ids_stay_when_the_inputs_change_places_or_a_clashing_row_is_edited(job, tmp_path):
    code = write_jsonl(tmp_path / "code.jsonl", numbered("code", 2))
    job.plan(numbered("chat", 2), input_file=[job.input, code])
    write_jsonl(code, [*numbered("code", 1), chat("edited", id=1)])
    plan = job.plan(input_file=[code, job.input])
    assert used(job) == ["code.jsonl:0", "code.jsonl:1", "0", "1"]
    assert plan.removed.tolist() == [False, False, False, True, False]


@pytest.mark.parametrize("seed", range(3))
def test_a_dump_uses_exactly_the_rows_that_its_inputs_have_now(job, tmp_path, seed):
    rng, inputs = random.Random(seed), {}
    for _ in range(10):
        named = rng.sample(["a.jsonl", "b.jsonl", "c.jsonl"], rng.randint(1, 3))
        for name in named:
            own_ids = rng.sample([*range(6), None, None, None], rng.randint(1, 8))
            inputs[name] = [
                tokens([ord(name[0]), rng.randrange(3), *range(10)], id=n) for n in own_ids
            ]
        job.plan(input_file=[write_jsonl(tmp_path / name, inputs[name]) for name in named])
        found = list(planned_conversations(Plan(job.root)))
        assert len({each.conversation.id for each in found}) == len(found)
        assert sorted(
            (each.file, each.conversation.input_ids.tolist()) for each in found
        ) == sorted(
            (str(tmp_path / name), row["input_ids"])
            for name, rows in inputs.items()
            for row in rows
        )
