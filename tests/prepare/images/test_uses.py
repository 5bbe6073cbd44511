"""What is done with a dump that has images: checks, views, exports, feeds and training."""

import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import hsdump
from hsdump.common.errors import UsageError
from hsdump.dataset.feed_protocol import IMAGE_REQUEST_TYPE, ImageRequest
from hsdump.prepare.images.planned import PlannedImages
from hsdump.store.dump.plan import Plan
from hsdump.store.states import conversation
from support import training
from support.data import dump_rows, verify_strictly
from support.feeds import feed_in_thread
from support.images import chat, image_model, image_rows, picture
from support.trainer_dumps import export_dump

pytestmark = pytest.mark.slow
ENGINE = {"engine": "transformers", "max_seq_len": 256}


def test_the_reference_notices_the_states_of_another_image(tmp_path, monkeypatch):
    monkeypatch.setattr(conversation, "sharing_keys", lambda ids, images: ids)
    rows = [chat(f"c{number}", picture(number), "What is this?") for number in range(2)]
    dump_rows(tmp_path, rows, model=image_model("qwen3_vl"), **ENGINE)
    assert "does not match" in hsdump.verify(tmp_path / "dump", reference=True).faults[0]


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text("")])
def test_a_lost_table_of_images_is_a_fault(image_dump, tmp_path, damage):
    root = shutil.copytree(image_dump, tmp_path / "dump")
    damage(root / "plan" / "0000" / "images.sqlite")
    assert "images.sqlite" in hsdump.verify(root).faults[0]


@pytest.mark.parametrize("format", ["shards", "speculators"])
def test_a_view_with_a_dump_of_text_exports_and_verifies(image_dump, tmp_path, format):
    model = image_model("qwen3_vl")
    dump_rows(tmp_path, [chat("more", "Only words, again.")], model=model, **ENGINE)
    (tmp_path / "ids").write_text("one\n")
    flags = {"output_dir": tmp_path / "view", "exclude_ids": tmp_path / "ids"}
    hsdump.select(hsdump.SelectConfig(dumps=[tmp_path / "dump", image_dump], **flags))
    for root in tmp_path / "view", export_dump(tmp_path / "view", tmp_path / "export", format):
        result = verify_strictly(root)
        assert (result.faults, result.num_compared) == ([], 10)


def test_dumps_of_other_pixels_share_no_view(image_dump, tmp_path):
    options = {"model": image_model("qwen3_vl"), "mm_processor_kwargs": {"do_normalize": False}}
    dump_rows(tmp_path, [chat("a", picture(1), "What?")], **options, **ENGINE)
    with pytest.raises(UsageError, match="do_normalize"):
        hsdump.select(
            hsdump.SelectConfig(dumps=[image_dump, tmp_path / "dump"], output_dir=tmp_path / "v")
        )


def test_a_holdout_parts_conversations_that_differ_only_in_their_image(tmp_path):
    rows = [chat(f"c{number}", picture(number), "What is this?") for number in range(12)]
    dump_rows(tmp_path, rows, model=image_model("qwen3_vl"), **ENGINE)
    hsdump.select(
        hsdump.SelectConfig(dumps=[tmp_path / "dump"], output_dir=tmp_path / "v", holdout=0.5)
    )
    assert all(len(hsdump.open(tmp_path / "v" / half)) >= 3 for half in ("train", "validation"))


def test_a_dumps_feed_needs_no_pixels(tmp_path):
    dump_rows(tmp_path, image_rows(tmp_path), model=image_model("qwen3_vl"), **ENGINE)
    plan = shutil.copytree(tmp_path / "dump", tmp_path / "plan")
    shutil.rmtree(plan / "shards")
    (tmp_path / "rows.jsonl").unlink()
    with feed_in_thread(dump=tmp_path / "dump") as feed:
        pairs = zip(hsdump.open(plan, feed=feed.url), hsdump.open(tmp_path / "dump"), strict=True)
        assert all(torch.equal(a["aux_hidden_states"], b["aux_hidden_states"]) for a, b in pairs)


def test_a_feed_takes_nothing_about_an_image_on_trust(image_dump):
    plan = Plan(image_dump)
    planned = next(each for each in plan.read_unit(0) if each.id == "one")
    (image,), read = planned.images, PlannedImages(plan, planned.images)

    def ask(image=image, data=None):
        files = {image.hash: np.frombuffer(data or read(image), np.uint8)}
        prompt = replace(planned.image_prompt, images=(image,))
        body = ImageRequest(input_ids=planned.input_ids, prompt=prompt, files=files)
        headers = {"Content-Type": IMAGE_REQUEST_TYPE}
        return feed.ask("/v1/states", body.model_dump_json(), **headers)[0]

    options = {"model": image_model("qwen3_vl"), **ENGINE}
    with feed_in_thread(images=True, **options) as feed:
        assert ask(data=picture(2)) == 400
        assert ask(replace(image, start=image.start + 1, count=image.count - 1)) == 400
        assert ask(replace(image, count=10**6)) == 400
        assert feed.ask("/v1/states", planned.input_ids.tolist())[0] == 400
        huge = {"Content-Type": IMAGE_REQUEST_TYPE, "Content-Length": str(2**27)}
        assert feed.ask("/v1/states", b"", **huge)[0] == 413
        assert ask() == 200
    with feed_in_thread(**options) as feed, pytest.raises(UsageError, match="with --images"):
        hsdump.open(image_dump, feed=feed.url)


def test_speculators_takes_steps(image_dump, tmp_path):
    words = *training.SPECULATORS, "--total-seq-len", 256, "--epochs", 2, "--train-data-ratio", 0.7
    with training.trainer_runner() as run:
        run(tmp_path, "hsdump", "train", "speculators", image_dump, "--", *words)
    (first, before), (_, after) = (training.speculators_result(tmp_path, n) for n in range(2))
    assert before != after and 0 < first["loss_epoch"] < math.inf
