"""What only a GPU can show. `make test-gpu` names this file; `make test` does not collect it."""

import json

import pytest
import torch
from hypothesis import example, given, settings

import hsdump
from hsdump.engines.vllm.command import vllm_release
from hsdump.engines.vllm.plugin_setup import OLDEST_FOR_IMAGES
from hsdump.store.codecs import CODECS, int4
from support.codecs import any_states, assert_within_loss, hard_states, round_trip
from support.data import assert_matches_transformers, dump_rows, random_tokens, token_rows
from support.images import assert_images_match, image_model, image_rows
from support.models import tiny_model
from support.servers import SMALL_GPU_CACHE

pytestmark = pytest.mark.slow
ROWS = token_rows(8, lengths=(11, 900)) + token_rows(4, seed=1, prefix=random_tokens(200))


@pytest.mark.parametrize(("engine", "name"), [("auto", "vLLM"), ("transformers", "Transformers")])
def test_run_starts_its_own_engine(tmp_path, engine, name):
    model, flags = tiny_model("qwen3", initializer_range=0.02), SMALL_GPU_CACHE * (engine == "auto")
    dump_rows(tmp_path, ROWS, model=model, engine=engine, vllm_args=flags)
    assert json.loads((tmp_path / "dump" / "engine.json").read_text())["engine"].startswith(name)
    assert_matches_transformers(tmp_path / "dump", ROWS)


@pytest.mark.parametrize("engine", ["vllm", "transformers"])
def test_images(tmp_path, engine):
    if engine == "vllm" and (vllm_release() or OLDEST_FOR_IMAGES) < OLDEST_FOR_IMAGES:
        pytest.skip("this vLLM takes no images beside token ids")
    flags = [*SMALL_GPU_CACHE, "--api-server-count", "2"] * (engine == "vllm")
    options = {"model": image_model("qwen3_vl"), "engine": engine, "vllm_args": flags}
    dump_rows(tmp_path, rows := image_rows(tmp_path), max_seq_len=512, **options)
    assert_images_match(tmp_path / "dump", rows)


@pytest.mark.parametrize("name", CODECS)
@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(drawn=any_states())
@example(drawn=(hard_states(4200, 2, 4096, seed=0), True))  # more than one block
def test_the_gpu_encodes_and_decodes_as_the_cpu_does(name, drawn):
    states, final = drawn
    on_cpu, on_gpu = round_trip(name, states, final), round_trip(name, states.cuda(), final)
    assert_within_loss(on_gpu, states, name)
    assert_within_loss(on_gpu, on_cpu, name)
    assert torch.equal(round_trip(name, states, final, device="cuda").cpu(), on_cpu)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_int4_is_the_same_with_triton_and_without(dtype, monkeypatch):
    states = hard_states(300, 2, 7000, seed=0).to("cuda", dtype)
    assert int4.gpu_kernels(states)
    with_triton = round_trip("int4", states)
    monkeypatch.setattr(int4, "gpu_kernels", lambda _: None)
    # A sum in another order can round the other way, which changes its whole group.
    assert (with_triton != round_trip("int4", states)).float().mean() < 0.01


def test_a_trainer_decodes_int4_on_its_gpu(tmp_path):
    dump_rows(tmp_path, ROWS, model=tiny_model("qwen3"), engine="transformers", dtype="int4")
    items = (hsdump.open(tmp_path / "dump", decode=decode) for decode in (True, False))
    for on_cpu, encoded in zip(*items, strict=True):
        on_gpu = encoded["states"].pin_memory().decode("cuda")
        assert on_gpu["aux_hidden_states"].is_cuda
        assert torch.equal(on_gpu["aux_hidden_states"].cpu(), on_cpu["aux_hidden_states"])
        torch.testing.assert_close(on_gpu["hidden_states"].cpu(), on_cpu["hidden_states"])
