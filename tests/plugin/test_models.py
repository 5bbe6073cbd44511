"""Other models and settings on real vLLM. Here `hsdump run` starts and stops the server."""

import json
import os
import shutil
from pathlib import Path

import psutil
import pytest

import hsdump
from hsdump.engines.vllm.engine import VllmRank
from support.commands import call
from support.data import (
    assert_matches_transformers,
    dump_rows,
    random_tokens,
    token_row,
    token_rows,
    write_jsonl,
)
from support.lora import make_adapter
from support.masks import save_byte_tokenizer
from support.models import tiny_model

pytestmark = pytest.mark.vllm
ROWS = token_rows(4, lengths=(11, 400)) + token_rows(3, seed=1, prefix=random_tokens(200))
CHUNKED = ["--max-num-batched-tokens", "128", "--max-num-seqs", "8"]


@pytest.fixture(autouse=True)
def no_server_is_left():
    before = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= before


def dump_and_check(folder, model, rows=ROWS, **options):
    settings = {"engine": "vllm", "max_seq_len": 512, "vllm_args": CHUNKED, "max_restarts": 0}
    assert dump_rows(folder, rows, model=model, **settings | options).complete
    assert_matches_transformers(folder / "dump", rows)


def test_experts_with_tensor_parallelism(tmp_path, monkeypatch):
    monkeypatch.setenv("KEEP_SPAWN", "1")
    # In float32, since rounding makes a random router choose other experts.
    model = tiny_model("qwen3_moe", dtype="float32")
    dump_and_check(tmp_path, model, vllm_args=[*CHUNKED, "-tp", "2", "--dtype", "float32"])
    (log,) = (tmp_path / "dump" / "logs").iterdir()
    assert "tensor_parallel_size=2" in log.read_text()


@pytest.mark.extended
def test_latent_attention(tmp_path):
    dump_and_check(tmp_path, tiny_model("deepseek_v2", initializer_range=0.02), vllm_args=[])


@pytest.mark.parametrize("kind", ["experts", "latent attention"])
def test_a_pipeline_with_layers_on_both_sides_of_its_boundary(tmp_path, kind):
    """vLLM relays the layers of neither model. test_proofs.py has a dense one."""
    flags = ["--pipeline-parallel-size", "2"]
    if kind == "experts":
        model = tiny_model("qwen3_moe", dtype="float32")
        flags += [*CHUNKED, "--dtype", "float32"]
    else:
        model = tiny_model("deepseek_v2", initializer_range=0.02)
    dump_and_check(tmp_path, model, vllm_args=flags, layers="0,3,4,5")
    assert json.loads((tmp_path / "dump" / "engine.json").read_text())["proofs"]["layer"] == 0


@pytest.mark.extended
def test_a_hybrid_of_linear_and_full_attention(tmp_path):
    # Every expert is used, since rounding makes a random router choose others.
    model = tiny_model("qwen3_next", initializer_range=0.02, num_experts_per_tok=4)
    dump_and_check(tmp_path, model)


def test_an_adapter_without_the_last_blocks_at_the_models_full_length(tmp_path):
    model = tiny_model(max_position_embeddings=512)
    rows = [*ROWS, token_row("full", random_tokens(512))]
    adapter = make_adapter(model, tmp_path / "adapter")
    dump_and_check(tmp_path, model, rows, lora=f"tuned={adapter}", no_final_state=True)

    settings = json.loads((tmp_path / "dump" / "dump.json").read_text())
    (tmp_path / "dump" / "dump.json").write_text(
        json.dumps(settings | {"lora": None, "lora_path": None})
    )
    assert max(hsdump.verify(tmp_path / "dump", reference=True).cosines.values()) < 0.99


def test_an_architecture_without_aux_outputs_is_refused_and_the_way_out_works(tmp_path, capsys):
    model = tiny_model("gemma2", initializer_range=0.02)
    places = "--input-file", write_jsonl(tmp_path / "rows.jsonl", ROWS), "--output-dir"
    flags = "--model", model, "--engine", "vllm", "--max-seq-len", 512
    outcome = call(capsys, "run", *places, tmp_path / "dump", *flags)
    (error,) = outcome.errors
    assert outcome.status == 1 and "Gemma2ForCausalLM does not expose its layers" in error
    assert "--model-impl transformers" in error
    (log,) = (tmp_path / "dump" / "logs").iterdir()
    assert "Starting to load model" in log.read_text() and "Loading weights" not in log.read_text()
    dump_and_check(tmp_path, model, vllm_args=[*CHUNKED, "--model-impl", "transformers"])


def test_a_vendors_launch_line_with_parsers(tmp_path):
    model = shutil.copytree(tiny_model("qwen3"), tmp_path / "model")
    save_byte_tokenizer(model, markers=["<think>", "</think>", "<tool_call>", "</tool_call>"])
    (tmp_path / "vllm.yaml").write_text(
        "max_num_batched_tokens: 128\nenable-prefix-caching: true\n"
    )
    line = f"""vllm serve {model} --reasoning-parser qwen3 --enable-auto-tool-choice
        --tool-call-parser hermes --served-model-name served --host 0.0.0.0 --port 8000
        --additional-config.mine 1 --config {tmp_path}/vllm.yaml --max_num_seqs=8 --tensor-par 1"""
    dump_and_check(tmp_path, model, vllm_args=line.split())


@pytest.mark.parametrize("family", [pytest.param("llama", marks=pytest.mark.extended), "qwen3_moe"])
def test_data_parallelism(tmp_path, monkeypatch, family):
    monkeypatch.setenv("KEEP_SPAWN", "1")
    ranks, dump = set(), VllmRank.dump

    def noting(rank, *arguments):
        ranks.add(rank.info.rank)
        return dump(rank, *arguments)

    monkeypatch.setattr(VllmRank, "dump", noting)
    flags = [*CHUNKED, "--data-parallel-size", "2", "--dtype", "float32"]
    if family == "qwen3_moe":  # its ranks step together; the CPU's kernel crashes under -ep
        monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
        flags += ["--worker-extension-cls", "support.cpu_experts.Collectives"]
        flags += ["--api-server-count", "1"]  # the other family has one for each rank
    dump_and_check(tmp_path, tiny_model(family, dtype="float32"), vllm_args=flags, shard_size="1MB")
    assert ranks == {0, 1}
