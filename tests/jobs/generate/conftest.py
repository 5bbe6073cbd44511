from types import SimpleNamespace

import pytest

from hsdump.engines.vllm import client
from support.generation import Command
from support.lora import make_adapter
from support.servers import serve
from support.stub_vllm import Stub
from support.thinker import make_thinker


@pytest.fixture
def command(tmp_path):
    return Command(tmp_path)


@pytest.fixture
def stub(tmp_path, monkeypatch):
    """A fake server. Its model has no tokenizer, so nothing heavy is imported."""
    monkeypatch.setattr(client, "FIRST_BACKOFF_SECONDS", 0.001)
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text("{}")
    with Stub(str(tmp_path / "model")).serving() as server:
        yield server


@pytest.fixture(scope="session")
def thinker_model(tmp_path_factory):
    return make_thinker(tmp_path_factory.mktemp("thinker"))


@pytest.fixture(scope="package")
def thinker(thinker_model, tmp_path_factory):
    """A stock server: float32, so that it is exact, with an adapter and processed logprobs."""
    adapter = make_adapter(thinker_model, tmp_path_factory.mktemp("adapter"), scale=0.1)
    engine = ["--dtype", "float32", "--max-model-len", "256"]
    more = ["--logprobs-mode", "processed_logprobs", "--enable-lora", "--max-lora-rank", "8"]
    more += ["--lora-modules", f"tiny={adapter}"]
    with serve(str(thinker_model), *engine, *more, plugin=False) as server:
        flags = ["--base-url", server.url]
        yield SimpleNamespace(url=server.url, flags=flags, engine=engine, adapter=adapter)


@pytest.fixture(scope="package")
def reference(thinker_model):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(thinker_model, dtype=torch.float32)
    return SimpleNamespace(model=model, tokenizer=AutoTokenizer.from_pretrained(thinker_model))
