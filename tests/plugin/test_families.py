"""Mending the models that vLLM runs only on large GPUs. Small stand-ins have their structure."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from transformers import LlamaConfig

from hsdump.common.errors import UsageError
from hsdump.store.dump.engine_record import EngineRecord, admit_engine
from hsdump_vllm import families, support
from hsdump_vllm.runners import Step
from hsdump_vllm.support import UnsupportedError

DEPTH, WIDTH, RANKS = 4, 8, 2
ROWS = torch.linspace(1, 2, 6 * WIDTH).view(6, WIDTH)


class Model(nn.Module):
    def __init__(self, kind, module):
        super().__init__()
        self.model = type(kind.__name__, (kind,), {"__module__": module})()

    def set_aux_hidden_state_layers(self, layers):
        self.model.aux_hidden_state_layers = layers


class Decoder(nn.Module):
    use_sequence_parallel, end_layer = False, DEPTH

    def __init__(self):
        super().__init__()
        self.layers, self.norm = nn.ModuleList(Block() for _ in range(DEPTH)), nn.RMSNorm(WIDTH)


class Block(nn.Module):
    """Adds 1 to the stream, but returns only its own rank's share of that, and works in place."""

    def forward(self, positions, hidden, residual):
        residual = hidden if residual is None else residual.add_(hidden * RANKS)
        return torch.full_like(hidden, 1 / RANKS), residual


class Unreduced(Decoder):
    def forward(self, rows):
        hidden, residual = rows.clone(), None
        for layer in self.layers:
            hidden, residual = layer(torch.arange(len(rows)), hidden, residual)
        return self.norm(residual.add_(hidden * RANKS))


class MixedStreams(Decoder):
    def forward(self, rows):
        return self.norm(rows.square()), [rows + k for k in self.aux_hidden_state_layers]


class NormInHead(Decoder):
    def forward(self, rows):
        return rows.square(), [rows + k for k in self.aux_hidden_state_layers]


def captured_step(model, layers):
    captured = families.capture_layers(model, layers)
    captured.skip_blocks_after(layers[-1] - 1)
    assert model.model.end_layer == DEPTH
    for _ in range(2):  # nothing of one step is left for the next
        post, aux = model.model(ROWS)
    return captured.mend(Step(set(), [], [], aux, post))


def test_partial_sums_are_reduced_and_the_last_layer_is_returned(monkeypatch):
    monkeypatch.setattr(families, "sum_over_ranks", lambda states: states.mul_(RANKS))
    model = Model(Unreduced, "vllm.models.deepseek_v32.nvidia.model")
    step = captured_step(model, (0, 2, DEPTH))
    torch.testing.assert_close(step.aux, [ROWS, ROWS + 2, ROWS + DEPTH])
    torch.testing.assert_close(step.post, model.model.norm(ROWS + DEPTH))


@pytest.mark.parametrize(
    ("kind", "name"),
    [(MixedStreams, "deepseek_v4"), (MixedStreams, "deepseek_v41"), (NormInHead, "kimi_k3")],
)
def test_the_last_state_is_the_norms_own_input_and_output(kind, name):
    model = Model(kind, f"vllm.models.{name}.nvidia.model")
    step = captured_step(model, (2, DEPTH))
    torch.testing.assert_close(step.aux, [ROWS + 2, ROWS + DEPTH])
    torch.testing.assert_close(
        [step.pre, step.post], [ROWS.square(), model.model.norm(ROWS.square())]
    )
    with pytest.raises(UnsupportedError, match="has no layer 0"):
        families.capture_layers(model, (0, 2))


def test_the_transformers_backend_runs_no_block_after_the_last_layer():
    backend = type("Base", (Model,), {"__module__": "vllm.model_executor.models.transformers.base"})
    model = backend(Unreduced, "transformers.models.toy")
    model.text_config = SimpleNamespace(num_hidden_layers=DEPTH)
    families.CapturedModel(model.model, holder=model).skip_blocks_after(2)
    torch.testing.assert_close(model.model(ROWS), model.model.norm(ROWS + 2))


@pytest.mark.parametrize("first", [{}, {"vLLM's --dtype": "bf16"}], ids=["0.1", "now"])
def test_a_dump_takes_one_kind_of_engine_also_if_its_record_is_older(tmp_path, first):
    def engine(**conditions):
        return EngineRecord(engine="vLLM", conditions={"vLLM's --dtype": "bf16"} | conditions)

    EngineRecord(engine="vLLM", conditions=first).save(tmp_path)
    admit_engine(tmp_path, engine(SWITCH="0"))
    admit_engine(tmp_path, EngineRecord(engine="Transformers"))
    for other in ({"vLLM's --dtype": "fp16"}, {"SWITCH": "1"}):
        with pytest.raises(UsageError, match=f"{next(iter(other))}: .* in the dump"):
            admit_engine(tmp_path, engine(**other))


def vllm_config(**cache):
    plain = {"cache_dtype": "auto", "mamba_ssm_cache_dtype": "auto"}
    model = {"dtype": torch.bfloat16, "quantization": None, "hf_overrides": {}}
    return SimpleNamespace(
        cache_config=SimpleNamespace(**plain | {"kv_cache_dtype_skip_layers": []} | cache),
        model_config=SimpleNamespace(**model, hf_config=LlamaConfig(), max_model_len=512),
        load_config=SimpleNamespace(load_format="auto"),
    )


def record_of(config):
    return EngineRecord(
        engine="vLLM", overrides=support.overrides(config), conditions=support.conditions(config)
    )


@pytest.mark.parametrize(
    ("first", "change", "named"),
    [
        ({}, {"cache_dtype": "fp8"}, "--kv-cache-dtype: not set"),
        ({}, {"mamba_ssm_cache_dtype": "int8"}, "--mamba-ssm-cache-dtype: not set"),
        ({"cache_dtype": "fp8"}, {"kv_cache_dtype_skip_layers": ["0"]}, "skip-layers: not set"),
        ({"cache_dtype": "nvfp4"}, {"sliding_window_cache_dtype": "fp8"}, "windows: not set"),
    ],
)
def test_a_dump_takes_one_kind_of_quantized_cache(tmp_path, first, change, named):
    admit_engine(tmp_path, record_of(vllm_config(**first)))
    other = vllm_config(**first | change)
    assert support.is_quantized(other)
    with pytest.raises(UsageError, match=named):
        admit_engine(tmp_path, record_of(other))


def test_cache_flags_that_quantize_nothing_do_not_stop_a_resume(tmp_path):
    first = admit_engine(tmp_path, record_of(vllm_config()))
    other = vllm_config(mamba_ssm_cache_dtype="float32", kv_cache_dtype_skip_layers=["0"])
    assert not support.is_quantized(other)
    assert admit_engine(tmp_path, record_of(other)) == first
