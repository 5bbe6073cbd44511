"""Both engines against Transformers, on conversations with images."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from aiohttp import web

import hsdump
from hsdump.common.errors import UsageError
from hsdump.prepare.images.processor import ImageProcessor
from hsdump.store.dump.folder import Dump
from support.commands import call, row_statuses
from support.data import dump_rows, verify_strictly, write_jsonl
from support.feeds import feed_in_thread
from support.images import (
    STEP_TOKENS,
    assert_images_match,
    chat,
    data_url,
    image_model,
    image_rows,
    picture,
)
from support.plans import Job
from support.servers import serve, serve_app

pytestmark = pytest.mark.slow
LAYERS = "0,1,2,5"  # Qwen3-VL adds more of the image to the first ones
CHUNKED = ["--max-num-batched-tokens", str(STEP_TOKENS), "--max-num-seqs", "8"]
SMALLER = {"max_pixels": 65536}  # than the large image
OPTIONS = {"layers": LAYERS, "mm_processor_kwargs": SMALLER}
ASK = "What is this?"


@pytest.fixture(scope="module")
def server():
    flags = "--images", "--layers", LAYERS, "--max-model-len", 512, "--limit-mm-per-prompt.video", 0
    with serve(
        image_model("qwen3_vl"), "--mm-processor-kwargs", json.dumps(SMALLER), *flags, *CHUNKED
    ) as server:
        yield server


@pytest.fixture(params=["transformers", pytest.param("vllm", marks=pytest.mark.vllm)])
def engine(request):
    """Options for a run of Qwen3-VL."""
    if request.param == "vllm":
        return request.getfixturevalue("server").options | OPTIONS
    return {"model": image_model("qwen3_vl"), "engine": "transformers"} | OPTIONS


def test_a_model_with_m_rope(tmp_path, engine):
    result = dump_rows(tmp_path, rows := image_rows(tmp_path), **engine)
    assert_images_match(tmp_path / "dump", rows)
    assert result.status.stored_rows < 0.9 * result.tokens
    assert result.computed_tokens < result.tokens or "base_url" not in engine


def test_a_window_may_begin_inside_an_image(tmp_path, engine):
    dump_rows(tmp_path, image_rows(tmp_path), window=2, **engine)
    assert any(item["position_ids"][0] > 0 for item in hsdump.open(tmp_path / "dump"))
    assert hsdump.verify(tmp_path / "dump", reference=True).faults == []


@pytest.mark.parametrize(("family", "format"), [("llava", "modelopt"), ("gemma3", "shards")])
def test_models_without_m_rope_on_transformers(tmp_path, family, format):
    options = {"model": image_model(family), "engine": "transformers", "format": format}
    dump_rows(tmp_path, rows := image_rows(tmp_path), **options)
    assert_images_match(tmp_path / "dump", rows)


@pytest.mark.vllm
def test_prompts_with_images_are_regenerated_and_dumped(tmp_path, server):
    from transformers import AutoModelForImageTextToText

    settings = {"regenerate": True, "temperature": 0, "max_tokens": 6, "dismiss": ["loop"]}
    rows = image_rows(tmp_path)
    assert dump_rows(tmp_path, rows, **settings, **server.options | OPTIONS).complete
    result = verify_strictly(tmp_path / "dump")
    assert (result.faults, result.num_compared) == ([], len(rows))
    # Each greedy token is the best one for the dumped states, so both stages saw the same images.
    head = AutoModelForImageTextToText.from_pretrained(image_model("qwen3_vl")).lm_head.float()
    replies = {}
    for item in hsdump.open(tmp_path / "dump"):
        trained = item["loss_mask"].nonzero()[:, 0]
        logits, sampled = (
            head(item["hidden_states"][trained - 1].float()),
            item["input_ids"][trained],
        )
        assert (logits.max(1).values - logits[range(len(trained)), sampled]).max() < 0.02
        replies[item["conversation_id"]] = sampled.tolist()
    assert replies["one"] != replies["other-of-one-size"]


@pytest.mark.parametrize("family", ["qwen3_vl", "llava", "gemma3"])
def test_tokens_with_a_placeholder_for_each_image_are_planned_as_their_chat_is(
    tmp_path_factory, family
):
    images = [picture(1), picture(2, (200, 90))]
    folders = [tmp_path_factory.mktemp(name) for name in ("chat", "tokens")]
    as_chat, as_tokens = (Job(image_model(family), folder) for folder in folders)
    as_chat.plan([chat("a", *images, ASK)])
    (expected,) = as_chat.conversations()
    ids, answer = expected.image_prompt.token_ids.tolist(), int(expected.loss_mask.sum())
    row = {"input_ids": ids, "loss_mask": [0] * (len(ids) - answer) + [1] * answer}
    row["images"] = list(map(data_url, images))
    as_tokens.plan([row, row | {"images": row["images"][:1]}], dismiss=["bad_image"])
    (found,) = as_tokens.conversations()
    assert found.input_ids.tolist() == expected.input_ids.tolist()
    assert (found.loss_mask.tolist(), found.images) == (
        expected.loss_mask.tolist(),
        expected.images,
    )
    assert as_tokens.rows("reason") == [(None,), ("bad_image",)]


@pytest.mark.vllm
@pytest.mark.extended
def test_llava_on_a_vllm_of_its_own_with_the_processors_settings(tmp_path):
    options = {"engine": "vllm", "vllm_args": CHUNKED, "max_seq_len": 512, "max_restarts": 0}
    options |= {"model": image_model("llava"), "mm_processor_kwargs": {"resample": 0}}
    dump_rows(tmp_path, rows := image_rows(tmp_path), layers=LAYERS, **options)
    assert_images_match(tmp_path / "dump", rows)


def test_an_image_that_changed_after_planning_fails_its_row_alone(tmp_path, engine, capsys):
    files = {name: tmp_path / f"{name}.png" for name in ("changed", "gone", "kept")}
    for number, file in enumerate(files.values()):
        file.write_bytes(picture(number))
    rows = [chat(name, Path(file.name), ASK) for name, file in files.items()]
    rows += [chat("edited", picture(5), ASK), chat("held", picture(6), ASK)]
    given = {"input_file": write_jsonl(tmp_path / "rows.jsonl", rows)}
    config = hsdump.RunConfig(output_dir=(root := tmp_path / "dump"), **given, **engine)
    hsdump.plan(config)
    files["changed"].write_bytes(picture(9))
    files["gone"].unlink()
    write_jsonl(given["input_file"], [*rows[:3], chat("edited", picture(8), ASK), rows[4]])

    assert not hsdump.run(config.model_copy(update={"input_file": []})).complete  # as planned
    assert hsdump.open(root).ids == ["kept", "held"]
    failures = Dump(root).survey().failures
    assert {f.reason for f in failures.values()} == {"bad_image"} and failures.keys() == {0, 1, 3}
    assert "rows.jsonl row 0: " in failures[0].detail and "has changed" in failures[0].detail

    # Restored, in another folder and with the rows in another order.
    (moved := tmp_path / "moved").mkdir()
    for number, file in enumerate(files.values()):
        file.unlink(missing_ok=True)
        (moved / file.name).write_bytes(picture(number))
    given["input_file"].unlink()
    given = {"input_file": write_jsonl(moved / "rows.jsonl", rows[::-1])}
    assert hsdump.run(hsdump.RunConfig(output_dir=root, **given, **engine)).conversations == 3
    assert set(row_statuses(capsys, root).values()) == {("dumped", None)}
    assert hsdump.verify(root, reference=True).faults == []


def test_tokens_that_the_engine_would_not_make_fail_their_row_alone(tmp_path, engine, monkeypatch):
    expand = ImageProcessor._expand
    monkeypatch.setattr(ImageProcessor, "_expand", lambda self, size: expand(self, (96, 64)))
    rows = [chat("right", picture(1), ASK), chat("wrong", picture(2, (200, 200)), ASK)]
    assert dump_rows(tmp_path, rows, **engine).status.failed == 1
    assert hsdump.open(tmp_path / "dump").ids == ["right"]


@pytest.mark.vllm
def test_a_server_with_other_settings_for_images_is_refused(tmp_path, server):
    options = server.options | {"layers": LAYERS, "mm_processor_kwargs": {"do_normalize": False}}
    with pytest.raises(UsageError, match=r"planned with the image processor .*do_normalize"):
        dump_rows(tmp_path, [chat("a", picture(1), ASK)], **options)


@pytest.mark.parametrize(
    "flags", [["--language-model-only"], ["--mm-processor-kwargs", '{"max_pixels": 4096}']]
)
def test_vllms_flags_that_would_change_the_images_are_refused(tmp_path, flags):
    with pytest.raises(UsageError, match=flags[0]):
        dump_rows(tmp_path, [chat("a", picture(1))], model=image_model("llava"), vllm_args=flags)


def test_a_feed_tells_images_of_one_size_apart_and_computes_each_once(tmp_path, engine):
    dump_rows(tmp_path, image_rows(tmp_path), **engine)
    plan = shutil.copytree(tmp_path / "dump", tmp_path / "plan")
    shutil.rmtree(plan / "shards")
    dumped = hsdump.open(tmp_path / "dump")
    with feed_in_thread(images=True, max_seq_len=256, **engine) as feed:
        for ours, theirs in zip(hsdump.open(plan, feed=feed.url), dumped, strict=True):
            pair = (item["aux_hidden_states"].float() for item in (ours, theirs))
            assert torch.cosine_similarity(*pair, dim=-1).min() > 0.999, ours["conversation_id"]
        computed = feed.metric("computed_tokens_total")
        assert len(list(hsdump.open(plan, feed=feed.url))) == len(dumped)
        assert feed.metric("computed_tokens_total") == computed


def test_remote_images_are_fetched_again_only_for_the_folder_that_allowed_it(tmp_path, capsys):
    async def send(request):
        return web.Response(body=picture(1))

    app = web.Application()
    app.router.add_get("/one.png", send)
    options = {"model": image_model("llava"), "engine": "transformers", "fetch_images": True}
    with serve_app(app) as url:
        row = {"prompt": f"<image>{ASK}", "response": "Blocks.", "image": f"{url}/one.png?s3cret"}
        assert dump_rows(tmp_path, [row], **options).conversations == 1
        assert hsdump.verify(tmp_path / "dump", reference=True).faults == []
        copy = shutil.copytree(tmp_path / "dump", tmp_path / "copy")
        outcome = call(capsys, "verify", copy, "--reference")
    assert outcome.status == 1 and "--fetch-images" in outcome.out
    assert not any(b"s3cret" in path.read_bytes() for path in copy.rglob("*") if path.is_file())
