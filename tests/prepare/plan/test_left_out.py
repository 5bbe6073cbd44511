"""A row is trained as it was meant or is left out, and a column flag must fit some row."""

import csv

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hsdump.cli.main import main
from hsdump.common.errors import HsdumpError
from hsdump.store.dump.notes import is_accepted
from support.masks import TRL_TEMPLATES
from support.plans import chat, tokens
from support.twin_chats import ASK, LAST, ROWS

IDS = list(range(20, 40))
CALLING, RESULT = ROWS["tool"]["messages"][1:3]
CASES = [  # a row, its reason, and the field or note that takes it back
    (chat("five", label=False), "marked_untrained", "label"),
    (chat("six", weight=0), "marked_untrained", "weight"),
    (chat("a", loss_mask=[0, 1]), "unclear_mark", "loss_mask"),
    (chat("b", context="Under the pot."), "unused_context", "context"),
    (chat("c", chat_template_kwargs={"documents": ["Tides"]}), "unused_context", "*.documents"),
    ({"prompt": " ", "response": "Under the pot."}, "empty_prompt", "empty_*"),
    (chat("d", tools=ROWS["tool"]["tools"]), "dropped_tools", "dropped_tools"),
    ({"messages": [ASK, CALLING, RESULT, LAST]}, "dropped_tool_call", "dropped_*"),
    ({"input_ids": IDS, "labels": [*IDS[1:], -100]}, "shifted_labels", "labels"),
    (tokens(IDS, position_ids=[*range(10)] * 2), "packed_sequences", "position_ids"),
]


@pytest.mark.parametrize(("row", "reason", "name"), CASES)
def test_a_row_is_left_out_until_it_is_dismissed(job, row, reason, name):
    job.write([*map(chat, range(30)), row])

    def last(*dismiss):
        job.plan(dismiss=list(dismiss))
        return job.rows("status", "reason")[30:]

    assert last() == [("skipped", reason)]
    assert "or train them with --dismiss" in job.rows()[-1]["detail"]
    assert last(name) == [("pending", None)]
    assert last("another", "left_out") == [("skipped", reason)]
    assert last(reason) == [("pending", None)]


def test_only_a_mark_is_a_loss_that_was_asked_for():
    reasons = {reason for _, reason, _ in CASES}
    assert {reason for reason in reasons if is_accepted(reason, [])} == {"marked_untrained"}
    assert all(is_accepted(reason, ["left_out"]) for reason in reasons)
    assert not is_accepted("too_long", ["left_out"]) and is_accepted("too_long", ["too_*"])


def test_strict_objects_to_a_lost_context_and_not_to_a_mark(job):
    job.plan([chat("a"), chat("b", skip=True)], strict=True)
    with pytest.raises(HsdumpError, match="--system-column context, or train them"):
        job.plan([*map(chat, range(30)), chat("b", context="Tides")], strict=True)


@pytest.mark.parametrize("per_turn", [False, True])
def test_a_lost_result_costs_only_the_answers_after_it(job, per_turn):
    rows = [{"messages": [ASK, LAST, RESULT]}, {"messages": [ASK, RESULT, LAST]}]
    job.plan(
        rows, chat_template=TRL_TEMPLATES / "phi3.jinja", per_turn=per_turn, dismiss="left_out"
    )
    assert job.rows("reason") == [(None,), ("dropped_turn",)]


def test_rows_that_are_left_out_take_no_part_of_a_sample(job):
    rows = [chat(n, **{"context": "Tides"} if n % 2 else {}) for n in range(40)]
    assert job.plan(rows, sample=15, dismiss="left_out").num_conversations == 15


def test_a_column_flag_is_for_the_inputs_that_have_the_column(job, tmp_path):
    job.write(map(chat, range(3)))
    table = tmp_path / "late.csv"
    table.write_text("q,a,text\n" + ",,Some plain text.\n" * 150 + "Why is that?,Because.,\n")
    flags = {"input_file": [job.input, table], "prompt_column": "q", "response_column": "a"}
    assert job.plan(**flags, limit=2).num_conversations == 2
    assert job.plan(**flags).num_conversations == 154


@pytest.mark.parametrize("flag", ["--response-column", "--loss-mask-column", "--id-column"])
def test_a_column_flag_that_fits_no_row_is_refused(job, capsys, flag):
    job.write([chat("old", regenerated="new"), "broken"])
    assert main(job.argv(flag, "regenrated")) == 2
    assert f"no row has the column of {flag} 'regenrated'" in capsys.readouterr().err
    assert not (job.root / "plan").exists()


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_a_null_answer_does_not_fall_back_on_the_one_that_it_replaces(job, suffix):
    rows = [{"prompt": "Why is that?", "response": "Old.", "new": new} for new in ("New.", None)]
    job.input = job.input.with_suffix(f".{suffix}")
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), job.input)
    elif suffix == "csv":
        with job.input.open("w") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    else:
        job.write(rows)
    job.plan(response_column="new", dismiss="no_assistant")
    assert job.rows("reason") == [(None,), ("no_assistant",)]
