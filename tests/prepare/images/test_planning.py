"""What a plan knows of images, held against the model's own processor."""

import io
import shutil

import numpy as np
import pytest
from PIL import Image

from hsdump.common.errors import UsageError
from hsdump.prepare.images.planned import PlannedImages
from hsdump.prepare.plan import processes
from hsdump.store.dump.plan import Plan
from hsdump.store.states.conversation import assign_rows, common_prefix
from support.commands import call
from support.images import END, chat, image_model, own_inputs, picture, template, turn
from support.masks import TRL_TEMPLATES, runs
from support.plans import Job, save_model

pytestmark = pytest.mark.slow  # processors need torchvision
FAMILIES = "qwen3_vl", "llava", "gemma3"
ASK, ANSWER = "What is this?", "A few blocks of colour."


@pytest.fixture
def job(tmp_path):
    return Job(image_model("qwen3_vl"), tmp_path)


def processor_of(model, **kwargs):
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(model, **kwargs)


def own_ids(model, row, **kwargs):
    return own_inputs(processor_of(model, **kwargs), row)["input_ids"][0].tolist()


def several_turns(name="turns"):
    turns = [
        turn("user", picture(1), picture(2, (200, 90)), "Two of them.\n"),
        turn("assistant", "First."),
        turn("user", "Before\n", picture(3, (64, 300)), "\nafter."),
        turn("assistant", "Second."),
        turn("user", picture(4)),
        turn("assistant", "Third."),
    ]
    return {"id": name, "messages": turns}


def trained(job, conversation):
    return runs(processor_of(job.model).tokenizer, conversation.input_ids, conversation.loss_mask)


def test_a_split_chat_has_the_images_up_to_each_answer(job):
    job.plan([several_turns()], chat_template=TRL_TEMPLATES / "qwen3_5_think.jinja")
    planned = job.conversations()
    assert [(c.id, len(c.images)) for c in planned] == [(f"turns:t{n}", n + 2) for n in range(3)]
    for conversation, text in zip(planned, ("First.", "Second.", "Third."), strict=True):
        assert trained(job, conversation) == [f"\n</think>\n\n{text}<|im_end|>"]
        answer = conversation.input_ids[conversation.loss_mask.argmax() - 1 :].tolist()
        assert conversation.image_prompt.token_ids[-len(answer) :].tolist() == answer


@pytest.mark.parametrize("family", FAMILIES)
def test_ids_are_the_processors_and_only_answers_are_trained(tmp_path, family):
    job, rows = Job(image_model(family), tmp_path), [several_turns(), chat("text", "Only words.")]
    assert not job.plan(rows).parts[0].notes
    planned = job.conversations()
    assert [c.input_ids.tolist() for c in planned] == [own_ids(job.model, row) for row in rows]
    assert trained(job, planned[0]) == [f"{word}.{END}" for word in ("First", "Second", "Third")]
    token = planned[0].input_ids[planned[0].images[0].start]
    covered = np.concatenate([np.arange(len(planned[0]))[i.tokens] for i in planned[0].images])
    assert covered.tolist() == np.flatnonzero(planned[0].input_ids == token).tolist()


@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_an_image_in_an_answer_is_not_trained(job, train_on):
    row = {"messages": [turn("user", "Draw."), turn("assistant", "Here:", picture(1), "Done.")]}
    job.plan([row], train_on=train_on)
    before, after = trained(job, *job.conversations())
    assert before.endswith("Here:") and after == f"Done.{END}"


def test_a_template_that_knows_only_text_gets_placeholders_and_one_that_drops_images_is_noticed(
    job,
):
    file, text = job.input.with_name("t.jinja"), "{{ m.role + ':' + m.content }}" + END
    file.write_text(
        "{% for m in messages %}" + text + "{% endfor %}{{ 'assistant:' * add_generation_prompt }}"
    )
    job.plan([chat("a", picture(1), ASK)], chat_template=file)
    decoded = processor_of(job.model).decode(job.conversations()[0].image_prompt.token_ids)
    assert decoded == f"user:<|image_pad|>\n{ASK}{END}assistant:{ANSWER}{END}"

    file.write_text(template("<|image_pad|>").replace("'image'", "'image' and m.role == 'user'"))
    job.plan(
        [{"messages": [turn("system", picture(1)), *chat("a", ASK)["messages"]]}],
        chat_template=file,
    )
    assert "prints the images of every role" in job.rows("detail")[0][0]


def test_the_processors_settings_are_the_dumps(job, tmp_path, capsys):
    job.model = shutil.copytree(job.model, tmp_path / "model")
    row, small = chat("a", picture(1, (384, 320)), ASK), {"max_pixels": 16384}
    job.plan([row], max_seq_len=100)
    assert job.rows("reason") == [("too_long",)]
    with pytest.raises(UsageError, match="has no 'max_pixel'"):
        job.plan(mm_processor_kwargs={"max_pixel": 4})
    job.plan(max_seq_len=100, mm_processor_kwargs=small)
    (planned,) = job.conversations()
    assert planned.input_ids.tolist() == own_ids(job.model, row, **small)
    assert [(image.count, image.grid) for image in planned.images] == [(12, (1, 6, 8))]
    assert (
        "[image " + planned.images[0].hash[:8] + ": 12 tokens]"
        in call(capsys, "show", job.root).out
    )

    job.commit(0)
    with pytest.raises(UsageError, match="--mm-processor-kwargs"):
        job.plan(max_seq_len=100)
    file = job.model / "processor_config.json"
    file.write_text(file.read_text().replace('"do_normalize": true', '"do_normalize": false'))
    with pytest.raises(UsageError, match="image processor has changed"):
        job.plan(max_seq_len=100, mm_processor_kwargs=small)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_cut_never_falls_inside_an_image(tmp_path, family):
    job = Job(image_model(family), tmp_path)
    job.plan([several_turns()])
    (whole,) = job.conversations()
    job.plan(on_too_long="truncate", max_seq_len=whole.images[3].start + 2)
    (cut,) = job.conversations()
    job.plan(per_turn=True)
    per_turn = job.conversations()
    assert [len(each.images) for each in per_turn] == [2, 3, 4]
    assert (
        cut.input_ids.tolist() == per_turn[1].input_ids.tolist() and cut.images == whole.images[:3]
    )
    assert cut.image_prompt.token_ids.tolist() == per_turn[1].image_prompt.token_ids.tolist()


def test_an_images_hash_is_part_of_a_conversations_identity(job):
    job.input.with_name("copy.png").write_bytes(picture(1))
    by_path = {"prompt": f"<image>\n{ASK}", "response": ANSWER, "image": "copy.png"}
    rows = [chat(None, picture(1), ASK), chat(None, picture(2), ASK), by_path]
    job.plan(rows)
    one, other, copy = job.conversations()
    assert one.input_ids.tolist() == other.input_ids.tolist()
    assert copy.id == f"{one.id}-1" and not other.id.startswith(one.id)
    stored = 2 * len(one) - one.images[0].start
    assert Plan(job.root).units.num_stored_rows.tolist() == [stored]
    job.plan(drop_duplicates=True)
    assert job.rows("reason") == [(None,), (None,), ("duplicate",)]


def test_units_keep_an_images_questions_together_and_share_every_common_prefix(job, monkeypatch):
    monkeypatch.setattr(processes, "num_cores", lambda: 2)
    rows = [
        chat(
            f"{image}-{ask}", f"Rule {image % 3}. " * 4, picture(image), picture(ask % 2), f"Q{ask}"
        )
        for ask in range(6)
        for image in range(50)
    ]
    plan = job.plan(rows, shard_size="1MB")
    assert plan.num_conversations == 300 and len(plan.units) > 5
    for number in range(len(plan.units)):
        unit = plan.read_unit(number)
        firsts = sorted({int(each.id.partition("-")[0]) for each in unit})
        assert firsts == list(range(firsts[0], firsts[-1] + 1))
        best = [
            max((common_prefix(c.keys, b.keys) for b in unit[:n]), default=0)
            for n, c in enumerate(unit)
        ]
        least = sum(map(len, unit)) - sum(best)
        assert assign_rows(unit, True)[1] == plan.units.num_stored_rows[number] == least


@pytest.mark.parametrize("saved", ["parquet", "folder"])
def test_a_datasets_image_column_is_read_again_and_not_kept(job, saved):
    import datasets

    files = [picture(number, kind="BMP") for number in range(5)]
    columns = {"prompt": [f"<image>{ASK}"] * 5, "response": [ANSWER] * 5, "image": files}
    dataset = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    job.input = job.input.with_name(saved)
    if saved == "parquet":
        dataset.to_parquet(job.input, batch_size=2)
    else:
        dataset.save_to_disk(job.input, num_shards=2)
    plan, images = job.plan(), [image for c in job.conversations() for image in c.images]
    assert list(map(PlannedImages(plan, images), images)) == files
    assert sum(p.stat().st_size for p in job.root.rglob("*") if p.is_file()) < 2 * len(files[0])


def test_a_bad_image_costs_one_row_and_is_planned_once_it_is_mended(job, tmp_path):
    Image.new("RGB", (3000, 3)).save(thin := io.BytesIO(), "PNG")
    rows = [
        chat("good", picture(1), ASK),
        chat("missing", tmp_path / "late.png", ASK),
        chat("thin", thin.getvalue(), ASK),
        chat("token", "What is <|image_pad|> for?"),
        {"id": "ids", "input_ids": own_ids(job.model, chat("a", picture(1), ASK))},
    ]
    job.plan(rows, train_on="all")
    assert job.rows("row", "reason") == [(0, None), *((row, "bad_image") for row in range(1, 5))]
    (tmp_path / "late.png").write_bytes(picture(2))
    job.input.touch()
    assert job.plan(train_on="all").num_conversations == 2


def test_a_model_without_a_tower_or_a_processor_leaves_images_out(job, tmp_path):
    rows = [chat("a", picture(1), ASK), chat("text", "Only words.")]
    bare = shutil.copytree(job.model, tmp_path / "bare")
    (bare / "processor_config.json").unlink()
    for model, said in (save_model(tmp_path / "text"), "takes only text"), (bare, "processor"):
        job.model = model
        assert not job.plan(rows).images
        assert job.rows("reason") == [("unsupported_content",), (None,)]
        assert said in job.rows("detail")[0][0]


def test_a_draw_tells_images_apart_wherever_their_rows_stand(job):
    rows = [chat(None, picture(number), ASK) for number in range(8)]
    job.plan(rows, sample=3, seed=1)
    drawn = {each.id for each in job.conversations()}
    shutil.rmtree(job.root)
    job.plan(rows[::-1], sample=3, seed=1)
    assert len(drawn) == 3 and drawn == {each.id for each in job.conversations()}
