"""The same folder again, with an input or settings that have moved on."""

import datetime
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hsdump.common.errors import UsageError
from hsdump.prepare.plan.part_builder import PartBuilder
from hsdump.prepare.rows.sources import Source
from hsdump.store.dump.settings import DumpSettings
from hsdump.store.dump.status import status
from support.plans import MAX_POSITIONS, TEMPLATE, VOCAB_SIZE, Job, chat, save_model, tokens

A, B, C = (chat(name, id=name) for name in "abc")


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_unchanged_input_is_not_even_read(job, monkeypatch):
    job.plan([A, B])
    before = snapshot(job.root)
    monkeypatch.delattr(Source, "records")
    assert job.plan().num_conversations == 2
    assert job.plan(limit=1).num_conversations == 2
    assert snapshot(job.root) == before


def test_grown_and_reordered_input_adds_and_tokenizes_only_what_is_new(job, encoded):
    too_long, nameless = chat("x" * 200, id="long"), chat("no id")
    job.plan([A, nameless, too_long, B], max_seq_len=100)
    job.commit(0)
    first_part = snapshot(job.root / "plan")
    encoded.clear()
    plan = job.plan([B, C, too_long, nameless, A], max_seq_len=100)
    assert [each.messages for each in encoded] == [C["messages"]]
    assert [(c.index, c.id) for c in plan.read_unit(1)] == [(3, "c")]
    assert job.rows("row", "id", "status", "reason") == [
        (0, "b", "dumped", None),
        (1, "c", "pending", None),
        (2, "long", "skipped", "too_long"),
        (3, None, "dumped", None),
        (4, "a", "dumped", None),
    ]
    assert first_part.items() <= snapshot(job.root / "plan").items()


def test_a_trial_counts_input_rows_across_files_and_is_extended(job, encoded, tmp_path):
    (tmp_path / "more.jsonl").write_text("\n".join(map(json.dumps, [B, C])))
    files = [job.input, tmp_path / "more.jsonl"]
    assert job.plan([A, "broken"], input_file=files, limit=3).num_conversations == 2
    assert status(job.root).rows == 3
    assert job.plan(input_file=files).catalog()["id"].to_pylist() == ["a", "b", "c"]
    assert len(encoded) == 3


def test_identical_rows_without_ids_are_all_kept_also_when_more_come(job):
    job.plan([chat("same"), chat("other"), chat("same")])
    before = [c.id for c in job.conversations()]
    job.plan([chat("same")] * 4 + [chat("other")])
    conversations = job.conversations()
    stem = before[0]
    assert [c.id for c in conversations] == [stem, before[1], *(f"{stem}-{n}" for n in (1, 2, 3))]
    assert conversations[4].input_ids.tolist() == conversations[0].input_ids.tolist()
    assert status(job.root).rows == 5


@pytest.mark.parametrize("columns", [{"id": "a"}, {}], ids=["with an id", "without"])
def test_tools_whose_keys_have_moved_are_other_tokens(tmp_path, columns):
    model = save_model(tmp_path / "model", "{{ tools | tojson }}" + TEMPLATE)
    job, tool = Job(model, tmp_path), {"name": "f", "description": "d"}
    job.plan([chat("x", tools=[tool], **columns)])
    job.plan([chat("x", tools=[dict(reversed(tool.items()))], **columns)])
    assert job.rows("status") == [("pending",)] and status(job.root).removed == 1


def test_a_given_id_that_looks_made_up_takes_no_row_away(job, tmp_path):
    made_up = job.plan([chat("x")]).read_unit(0)[0].id
    job.plan([chat("y", id=made_up), chat("x")], output_dir=tmp_path / "other")
    assert status(tmp_path / "other").pending == 2


def test_saving_the_rows_as_parquet_adds_nothing(job, tmp_path, encoded):
    rows = [chat("one", source="web"), {"prompt": "Hello there", "response": "Hi"}, A]
    job.plan(rows)
    columns = ["response", "id", "messages", "prompt"]
    table = pa.table({name: [row.get(name) for row in rows] for name in columns})
    pq.write_table(table, tmp_path / "rows.parquet")
    assert job.plan(input_file=tmp_path / "rows.parquet").num_conversations == len(encoded) == 3
    assert job.rows("file") == [(str(tmp_path / "rows.parquet"),)] * 3


def test_a_duplicate_is_planned_once_the_unusable_first_row_is_gone(job):
    job.plan([tokens(range(5), id="a"), A, B])
    assert job.rows("reason") == [("too_short",), ("duplicate_id",), (None,)]
    job.plan([A, B])
    assert [c.id for c in job.conversations()] == ["b", "a"]


def test_other_column_flags_read_the_file_again(job):
    job.plan([A, {"q": "A question", "a": "An answer"}])
    job.commit(0)
    assert job.plan(prompt_column="q", response_column="a").num_conversations == 2


def test_rows_that_the_model_cannot_take(job):
    rows = [tokens([VOCAB_SIZE] * 20), tokens([1] * (MAX_POSITIONS + 1))]
    job.plan([*rows, tokens([VOCAB_SIZE - 1] * MAX_POSITIONS)])
    assert job.rows("reason") == [("unsupported_content",), ("too_long",), (None,)]
    plan = job.plan(output_dir=job.root.with_name("cut"), on_too_long="truncate")
    assert plan.catalog()["num_tokens"].to_pylist() == [MAX_POSITIONS] * 2


def test_other_settings_are_refused_by_name_before_anything_is_written(job):
    job.plan([A])
    job.commit(0)
    before = snapshot(job.root)
    with pytest.raises(UsageError, match=r"(?s)--layers.*--max-seq-len"):
        job.plan([A, B], layers="1,2", max_seq_len=99)
    assert snapshot(job.root) == before
    (job.root / "dump.json").unlink()
    with pytest.raises(UsageError, match=r"--max-seq-len: \d+ in the plan"):
        job.plan(max_seq_len=99)


def test_a_try_that_planned_nothing_binds_no_settings(job):
    assert job.plan([A], max_seq_len=12).num_conversations == 0
    assert job.rows("reason") == [("too_long",)]
    assert len(job.plan(max_seq_len=12).parts) == 1
    assert job.plan(max_seq_len=100).num_conversations == 1
    assert DumpSettings.of(job.root).max_seq_len == 100
    job.commit(0)
    with pytest.raises(UsageError, match="--max-seq-len"):
        job.plan(max_seq_len=12)


@pytest.mark.parametrize(
    "flags",
    [
        {"input_file": "missing.jsonl"},
        {"layers": "99"},
        {"format": "modelopt", "dtype": "fp8"},
        {"chat_template": "missing.jinja"},
        {"lora": "name=missing"},
    ],
    ids=str,
)
def test_a_wrong_call_creates_nothing(job, flags):
    with pytest.raises(UsageError):
        job.plan([A], **flags)
    assert not job.root.exists()


def test_a_dated_template_keeps_the_date_of_the_first_run(tmp_path):
    model = save_model(tmp_path / "model", "{{ strftime_now('%Y') }}" + TEMPLATE)
    job = Job(model, tmp_path)
    job.plan([A], template_date="2001-02-03")
    job.plan([A, chat("a", id="again")])
    first, second = job.conversations()
    assert first.input_ids.tolist() == second.input_ids.tolist()
    job.commit(0)
    with pytest.raises(UsageError, match="--template-date"):
        job.plan(template_date="2002-02-03")


def overtake_once(monkeypatch, rival):
    """Let `rival` run after the next part is built, and before it is committed."""
    check = PartBuilder.check_not_overtaken

    def check_then_lose(builder):
        check(builder)
        monkeypatch.setattr(PartBuilder, "check_not_overtaken", check)
        rival()

    monkeypatch.setattr(PartBuilder, "check_not_overtaken", check_then_lose)


def test_a_loser_takes_the_winners_plan_and_date(tmp_path, monkeypatch):
    job = Job(save_model(tmp_path / "model", "{{ strftime_now('%Y') }}" + TEMPLATE), tmp_path)
    overtake_once(monkeypatch, lambda: job.plan(template_date="2001-02-03", shard_size=1))
    plan = job.plan([A, B])
    assert (len(plan.parts), len(plan.units)) == (1, 2)
    assert DumpSettings.of(job.root).template_date == datetime.date(2001, 2, 3)


def test_a_loser_with_other_input_adds_its_own(job, monkeypatch, tmp_path):
    (tmp_path / "rival.jsonl").write_text(json.dumps(B))
    overtake_once(monkeypatch, lambda: job.plan(input_file=tmp_path / "rival.jsonl"))
    assert job.plan([A, B]).catalog()["id"].to_pylist() == ["b", "a"]
    assert not list((job.root / ".partial").iterdir())


def test_a_loser_with_other_settings_is_refused(job, monkeypatch):
    overtake_once(monkeypatch, lambda: job.plan(train_on="all"))
    with pytest.raises(UsageError, match="--train-on"):
        job.plan([A])
    assert job.conversations()[0].loss_mask.all()
