"""What only a GPU can show. `make test-gpu` names this file; `make test` does not collect it."""

import json

import pytest
import torch

from hsdump.codecs.base import CODECS
from support.codecs import assert_within_loss, hard_states, round_trip
from support.data import assert_matches_transformers, dump_rows, random_tokens, token_rows
from support.models import tiny_model

ROWS = token_rows(8, lengths=(11, 900)) + token_rows(4, seed=1, prefix=random_tokens(200))


@pytest.mark.parametrize(("engine", "name"), [("auto", "vLLM"), ("transformers", "Transformers")])
def test_run_starts_its_own_engine(tmp_path, engine, name):
    # The card may be shared, so vLLM gets a small cache.
    small = ["--kv-cache-memory-bytes", str(1 << 29), "--gpu-memory-utilization", "0.02"]
    model = tiny_model("qwen3", initializer_range=0.02)
    dump_rows(tmp_path, ROWS, model=model, engine=engine, vllm_args=small * (engine == "auto"))
    assert json.loads((tmp_path / "dump" / "engine.json").read_text())["engine"].startswith(name)
    assert_matches_transformers(tmp_path / "dump", ROWS)


@pytest.mark.parametrize("name", CODECS)
@pytest.mark.parametrize("width", [100, 4096])
def test_the_gpu_encodes_and_decodes_as_the_cpu_does(name, width):
    states = hard_states(300, 4, width, seed=0)
    on_cpu, on_gpu = round_trip(name, states), round_trip(name, states.cuda())
    assert_within_loss(on_gpu, states, name)
    assert_within_loss(on_gpu, on_cpu, name)
    assert torch.equal(round_trip(name, states, device="cuda").cpu(), on_cpu)
