"""Plain text, a conversation for each turn, and what is said of fields that are not used."""

import json

import pytest

import hsdump
from hsdump.cli.main import main
from hsdump.common.errors import UsageError
from hsdump.prepare.plan.scanner import Scanner
from hsdump.store.dump.status import status
from support.masks import TRL_TEMPLATES, decode, make_encoder, runs
from support.plans import chat, make_plan
from support.twin_chats import AGAIN, ANSWER, ASK, LAST, ROWS

QWEN3 = TRL_TEMPLATES / "qwen3.jinja"


@pytest.fixture(scope="module")
def tokenizer(weightless_model):
    return make_encoder(weightless_model).tokenizer


def test_plain_text_gets_no_template_and_is_all_trained(job, tokenizer):
    rendered = "<s>user\nHi</s><s>assistant\nHello</s>"
    job.plan([{"text": rendered}, chat("x", body="Once upon a time.")], dismiss="body")
    first, second = job.conversations()
    assert (decode(tokenizer, first.input_ids), first.loss_mask.all()) == (rendered, True)
    assert not second.loss_mask.all()
    job.plan(text_column="Body")
    texts = {decode(tokenizer, c.input_ids) for c in job.conversations()}
    assert texts == {rendered, "Once upon a time."}


def test_each_turn_is_dumped_as_the_model_saw_and_wrote_it(job, tokenizer):
    row = ROWS["earlier_reasoning"] | {"id": "a"}
    plan = job.plan([row], chat_template=QWEN3, per_turn=True)
    assert job.rows("row", "id", "conversation_id") == [(0, "a", "a:t0"), (0, "a", "a:t1")]
    answers = [("Some", "first"), ("More", "second")]
    for number, conversation in enumerate(job.conversations()):
        seen = tokenizer.apply_chat_template(
            row["messages"][: 2 * number + 1],
            chat_template=QWEN3.read_text(),
            add_generation_prompt=True,
            tokenize=False,
        )
        written = "<think>\n{} thought.\n</think>\n\nThe {} answer.<|im_end|>"
        ids, mask = conversation.input_ids, conversation.loss_mask
        assert runs(tokenizer, ids, mask, 0)[0] == seen
        assert runs(tokenizer, ids, mask) == [written.format(*answers[number])]
    assert status(job.root).notes == {}
    assert plan.units.num_stored_rows.sum() < plan.units.num_tokens.sum()


def test_per_turn_holds_for_a_limit_a_sample_and_a_resume(job, tmp_path):
    turns = [ASK, ANSWER | {"loss": False}, AGAIN, LAST, ASK, ANSWER, AGAIN]
    job.write([{"messages": turns}] * 2 + [chat("x")])
    hsdump.plan(job.config(per_turn=True))
    job.commit(0)
    job.input.touch()
    plan = make_plan(hsdump.RunConfig(output_dir=job.root))
    ends = [name.partition(":")[2] for name in plan.catalog()["id"].to_pylist()]
    assert ends == ["t1", "t2", "t1-1", "t2-1", "t0"]
    assert (plan.first_rows(1), plan.first_rows(2)) == ([0, 1], [0, 1, 2, 3])
    with pytest.raises(UsageError, match="--per-turn"):
        job.plan()
    for count in (1, 2, 3):
        assert job.plan(output_dir=tmp_path / "b", per_turn=True, sample=count).first_rows(9) == [
            *range(count)
        ]


def test_a_row_of_very_many_turns_is_refused(job, encoded):
    job.plan([{"messages": [ASK, ANSWER] * 3000}], per_turn=True)
    assert (job.rows("reason"), encoded) == ([("too_large",)], [])


def test_nothing_of_a_broken_array_is_planned(job, capsys):
    lines = json.dumps([chat(n) for n in range(100)], indent=1).splitlines()
    job.input.write_text("\n".join(lines[:1100]))
    assert main(job.argv()) == 2
    assert f"cannot use {job.input}: line 1100, " in capsys.readouterr().err
    assert not (job.root / "plan").exists()


def test_an_unused_field_is_counted_and_an_error_under_strict(job, capsys):
    pair = {"prompt": "Why?", "response": "Because.", "license": "MIT"}
    job.write([pair, pair | {"solution": "Tides"}, pair | {"solution": "Winds"}])
    assert main(job.argv()) == 0
    line = (
        "In 2 rows: the field 'solution' could change the text or the mask, and is not used. "
        f"First at {job.input} row 1. Use it with --response-column solution, or accept this with "
        "--dismiss solution"
    )
    assert line in capsys.readouterr().out
    for command in ("plan", "run"):
        assert main([command, *job.argv("--strict")[1:]]) == 1
        assert line in capsys.readouterr().err
    assert main(job.argv("--strict", "--dismiss", "solution")) == 0
    assert "could change" not in "".join(capsys.readouterr())


def test_a_field_that_is_added_later_is_noticed(job):
    job.plan([chat("a")])
    assert job.plan([chat("a", solution="b")]).num_conversations == 1
    assert list(status(job.root).notes) == ["unused:solution"]


def test_the_kinds_of_note_are_bounded(job):
    job.plan([chat("a", meta={f"a,{n} answer": "Hm."}) for n in range(35)])
    assert [tally.count for tally in status(job.root).notes.values()] == [1] * 32 + [3]
    job.plan(dismiss="META")
    assert status(job.root).notes == {}


def mark_as_first_release(job):
    path = job.root / "plan" / "0000" / "part.json"
    part = json.loads(path.read_text())
    del part["reading"], part["input"]["mix"], part["input"]["dismissed"]
    path.write_text(json.dumps(part))


def as_the_first_release_planned(job, monkeypatch, given):
    """Plan as the first release did, which ignored the `loss` flag."""
    job.write(given)
    scan = Scanner._parse_record

    def without_flags(self, source, record):
        text = record.payload.replace(', "loss": false', "")
        return scan(self, source, type(record)(record.row, text))

    with monkeypatch.context() as patch:
        patch.setattr(Scanner, "_parse_record", without_flags)
        job.plan(per_turn=False)
    mark_as_first_release(job)
    job.commit(0)


def test_an_older_plan_is_kept_with_a_warning_of_the_rows_that_differ(job, monkeypatch, capsys):
    flagged = {"id": "b", "messages": [ASK, ANSWER | {"loss": False}, AGAIN, LAST]}
    as_the_first_release_planned(job, monkeypatch, [chat("a"), flagged])
    before = [c.token_hash for c in job.conversations()]
    assert len(job.plan().parts) == 1
    said = capsys.readouterr().err
    assert "1 of its rows now give other" in said and f"{job.input} row 1." in said
    assert [c.token_hash for c in job.conversations()] == before
    job.input.touch()
    assert job.plan().removed.tolist() == [False, True, False]
    assert "now give other" not in capsys.readouterr().err


def test_an_older_plan_that_reads_the_same_is_resumed_in_silence(job, monkeypatch, capsys):
    as_the_first_release_planned(job, monkeypatch, [chat("a"), "broken", chat("")])
    job.plan()
    job.plan([chat("a"), chat("b")])
    assert capsys.readouterr().err == ""


def test_an_older_plan_of_no_usable_row_is_made_anew(job):
    assert job.plan([{"txet": "Once upon a time."}]).num_conversations == 0
    mark_as_first_release(job)
    assert job.plan([{"text": "Once upon a time."}]).num_conversations == 1
