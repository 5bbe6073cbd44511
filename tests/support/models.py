"""Tiny random models, saved from Transformers' own configs. They have no tokenizer."""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE = 512
DEPTH = 8  # so `eagle3` is layers 2, 4 and 5

_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": DEPTH,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.05,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
FAMILIES = {
    "llama": {},
    "qwen3": {"head_dim": 32},
    "gemma2": {"head_dim": 32},
    "gemma3_text": {"head_dim": 32},
    "gpt2": {},
    "qwen3_moe": {"head_dim": 32, "num_experts": 4, **_EXPERTS},
    "deepseek_v2": {
        "num_key_value_heads": 4,
        "n_routed_experts": 4,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 6,
        "q_lora_rank": None,
        **_EXPERTS,
    },
    "qwen3_next": {
        "head_dim": 64,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "num_experts": 4,
        "shared_expert_intermediate_size": 128,
        **_EXPERTS,
    },
}


@functools.cache
def tiny_model(family="llama", seed=0, dtype="bfloat16", **overrides):
    """The model's folder, made once per process."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **_COMMON | FAMILIES[family] | overrides)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name or "ln_" in name:  # else a skipped norm would only change the scale
                parameter.add_(torch.rand_like(parameter) - 0.5)
    folder = Path(tempfile.mkdtemp(prefix=f"tiny-{family}-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    return folder


def edited_model(source, folder, edit):
    """A copy of a model folder, after `edit(weights)`."""
    from safetensors.torch import load_file, save_file

    shutil.copytree(source, folder)
    weights = load_file(source / "model.safetensors")
    edit(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder
