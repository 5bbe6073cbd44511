"""A target's head and embeddings, read from quantized layers, adapters and older files."""

import json

import pytest
import torch
from safetensors.torch import load_file

import hsdump
from hsdump.dataset.teacher.quantized import plain_weight
from hsdump.dataset.teacher.target import TargetFiles
from support.models import edited_model, tiny_model

ROWS, WIDTH, GROUP = 200, 256, 64


def pack(values, bits):
    """Along each row, the first value in the lowest bits."""
    grouped = values.long().unflatten(1, (-1, 32 // bits))
    return (grouped << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def layers():
    """Yield a name, a layer's tensors, its quantization_config, and the weight that it means."""
    torch.manual_seed(0)
    scales = torch.rand(ROWS, WIDTH // GROUP) + 0.5
    in_order, shuffled = torch.arange(WIDTH) // GROUP, torch.randperm(WIDTH) // GROUP
    fp8 = torch.randn(ROWS, WIDTH).to(torch.float8_e4m3fn)
    yield "fp8", {"weight": fp8, "weight_scale": torch.tensor(0.5)}, {}, fp8.float() / 2
    blocks = torch.rand(2, 2)
    spread = blocks.repeat_interleave(128, 0).repeat_interleave(128, 1)[:ROWS]
    yield "fp8 blocks", {"weight": fp8, "weight_scale_inv": blocks}, {}, fp8.float() * spread
    int8 = torch.randint(-128, 128, (ROWS, WIDTH), dtype=torch.int8)
    yield "int8", {"weight": int8, "weight_scale": scales[:, 0]}, {}, int8 * scales[:, :1]
    for bits in 4, 8:
        values = torch.randint(2**bits, (ROWS, WIDTH))
        zeros = torch.randint(1, 2**bits, scales.shape)
        layer = {"weight_packed": pack(values, bits), "weight_scale": scales}
        layer["weight_shape"] = torch.tensor([ROWS, WIDTH])
        yield f"packed {bits}", layer, {}, (values - 2 ** (bits - 1)) * scales[:, in_order]
        weight = (values - zeros[:, shuffled]) * scales[:, shuffled]
        more = {"weight_zero_point": pack(zeros.T, bits).T, "weight_g_idx": shuffled}
        yield f"packed {bits} with zeros", layer | more, {}, weight
        gptq = {"qweight": pack(values, bits).T, "scales": scales.T, "g_idx": shuffled}
        yield f"gptq {bits}", gptq | {"qzeros": pack(zeros.T - 1, bits)}, {}, weight
        second = {"checkpoint_format": "gptq_v2"}
        yield f"gptq v2 {bits}", gptq | {"qzeros": pack(zeros.T, bits)}, second, weight
    values, zeros = torch.randint(16, (ROWS, WIDTH)), torch.randint(16, scales.shape)
    order = torch.arange(ROWS).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
    awq = {"qweight": pack(values[order].T, 4), "qzeros": pack(zeros[order].T, 4)}
    weight = (values - zeros[:, in_order]) * scales[:, in_order]
    yield "awq", awq | {"scales": scales.T}, {}, weight
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[values % 8] * (1 - 2 * (values // 8))
    pairs, weight = (values[:, ::2] + 16 * values[:, 1::2]).byte(), sizes * scales[:, in_order]
    two, fp4 = torch.tensor(2.0), {"weight_scale": scales}
    yield "nvfp4", fp4 | {"weight": pairs, "weight_scale_2": two}, {}, weight * 2
    yield "nvfp4 packed", fp4 | {"weight_packed": pairs, "weight_global_scale": two}, {}, weight / 2
    halves = torch.full(scales.shape, 126, dtype=torch.uint8)
    yield "mxfp4", {"weight_packed": pairs, "weight_scale": halves}, {}, sizes / 2


def test_each_quantization_is_undone():
    for name, layer, method, weight in layers():
        torch.testing.assert_close(plain_weight(layer, method), weight, msg=name)


def test_an_unknown_quantization_is_refused(tmp_path):
    def quantize(weights):
        weights["lm_head.weight"] = weights["lm_head.weight"].to(torch.int8)

    with pytest.raises(hsdump.UsageError, match="quantization that hsdump cannot undo"):
        TargetFiles(str(edited_model(tiny_model(), tmp_path / "m", quantize))).teacher()


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["lm_head", "embed_tokens"], "alpha_pattern": {"lm_head": 32}},
        {"target_modules": ["lm_head"], "use_rslora": True},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "model.norm"]},
    ],
)
def test_an_adapter_is_merged_as_peft_merges_it(tmp_path, settings):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    folder = tiny_model(dtype="float32")
    config = LoraConfig(r=4, init_lora_weights=False, **settings)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(folder), config)
    for name, parameter in adapted.named_parameters():
        parameter.data += 0.1 * ("modules_to_save" in name)
    adapted.save_pretrained(tmp_path)
    merged, target = adapted.merge_and_unload(), TargetFiles(str(folder), adapter=str(tmp_path))
    assert target.is_adapted() and not TargetFiles(str(folder)).is_adapted()
    torch.testing.assert_close(target.teacher().head, merged.lm_head.weight)
    torch.testing.assert_close(target.embeddings(), merged.model.embed_tokens.weight)
    torch.testing.assert_close(torch.tensor(target.norms()[0].weight), merged.model.norm.weight)


def test_pickled_weights_and_a_config_that_transformers_does_not_know(tmp_path):
    weights = load_file(tiny_model() / "model.safetensors")
    torch.save(weights, tmp_path / "pytorch_model.bin")
    config = {"model_type": "unheard_of", "text_config": {"logits_scaling": 4}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    teacher = TargetFiles(str(tmp_path)).teacher()
    assert torch.equal(teacher.head, weights["lm_head.weight"]) and teacher.scale == 0.25
