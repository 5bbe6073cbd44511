"""More architectures on real vLLM, a start each. `make test-models` names this file."""

import pytest
import torch

import hsdump
from support.data import assert_matches_transformers, dump_rows, random_tokens, token_rows
from support.images import assert_images_match, image_model, image_rows
from support.models import MULTIMODAL, tiny_model

ROWS = token_rows(4, lengths=(100, 300)) + token_rows(3, seed=1, prefix=random_tokens(300))
NATIVE = ["mistral", "phi3", "apertus", "granite", "gpt_oss", "cohere2_moe", "llama4_text"]
THROUGH_TRANSFORMERS = ["gemma3_text", "olmo2", "mixtral", "glm4_moe"]


def dump_and_check(folder, family, *flags, **options):
    args = ["--max-num-batched-tokens", "256", *flags]
    settings = {"engine": "vllm", "max_seq_len": 512, "vllm_args": args, "max_restarts": 0}
    assert dump_rows(folder, ROWS, model=tiny_model(family), **settings | options).complete
    assert_matches_transformers(folder / "dump", ROWS)


@pytest.mark.parametrize("family", NATIVE)
def test_vllms_own_models(tmp_path, family):
    dump_and_check(tmp_path, family, layers="0,2,5,7")


@pytest.mark.parametrize("family", THROUGH_TRANSFORMERS)
def test_models_through_transformers(tmp_path, family):
    dump_and_check(tmp_path, family, "--model-impl", "transformers")


@pytest.mark.parametrize("family", MULTIMODAL)
def test_multimodal_models(tmp_path, family):
    # Gemma 4 does not scale its attention, so with random weights rounding grows layer by layer.
    exact = ["--dtype", "float32"] if family == "gemma4" else []
    dump_and_check(tmp_path, family, *exact, layers="0,2,5,7")


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("granite", "-pp 3"),  # it counts its layers from 0 on each stage
        ("gpt_oss", "-pp 2"),
        ("qwen3_5", "-pp 2"),
        ("llama", "-pp 2 --model-impl transformers"),
        ("qwen3", "-pp 2 -tp 2"),
    ],
)
def test_pipelines(tmp_path, family, flags):
    dump_and_check(tmp_path, family, *flags.split(), layers="0,2,3,4,5,7")


def test_a_pipeline_that_cannot_be_captured_is_refused_before_its_weights_load(tmp_path):
    with pytest.raises(hsdump.HsdumpError, match="Cohere2MoeForCausalLM with pipeline parallelism"):
        dump_and_check(tmp_path, "cohere2_moe", "-pp", "2")
    (log,) = (tmp_path / "dump" / "logs").iterdir()
    assert "Loading weights" not in log.read_text()


def test_the_transformers_backend_without_its_last_blocks(tmp_path):
    dump_and_check(tmp_path, "llama", "--model-impl", "transformers", no_final_state=True)


def test_images_in_a_pipeline(tmp_path):
    rows = dump_images(tmp_path, "qwen3_vl", "-pp", "2")
    assert_images_match(tmp_path / "dump", rows)


def dump_images(folder, family, *flags):
    options = {"engine": "vllm", "max_seq_len": 512, "vllm_args": list(flags), "max_restarts": 0}
    dump_rows(folder, rows := image_rows(folder), model=image_model(family), **options)
    return rows


def test_images_through_two_front_ends(tmp_path, monkeypatch):
    monkeypatch.setenv("KEEP_SPAWN", "1")
    rows = dump_images(tmp_path, "qwen3_vl", "--api-server-count", "2")
    assert_images_match(tmp_path / "dump", rows)


def test_images_through_transformers_are_refused_with_a_remedy(tmp_path):
    with pytest.raises(hsdump.HsdumpError, match=r"returns no layers.*--engine transformers"):
        dump_images(tmp_path, "gemma3", "--model-impl", "transformers")


def test_text_alone_has_the_same_states_with_and_without_the_tower(tmp_path):
    options = {"model": image_model("qwen3_vl"), "engine": "vllm", "no_shared_prefixes": True}
    *with_images, text = image_rows(tmp_path / "both")
    dump_rows(tmp_path / "both", [text, *with_images], max_inflight=1, **options)
    dump_rows(tmp_path / "text", [text], **options)
    both, alone = (hsdump.open(tmp_path / name / "dump")[0] for name in ("both", "text"))
    torch.testing.assert_close(both["hidden_states"], alone["hidden_states"], atol=0.1, rtol=0)
    (log,) = (tmp_path / "text" / "dump" / "logs").iterdir()
    assert "'language_model_only': True" in log.read_text()
