"""A small random LoRA adapter."""

import json
from pathlib import Path


def make_adapter(model, folder, *, rank=4, scale=0.05, seed=0):
    """Save an adapter in PEFT's layout for a Llama-like model, without loading its weights.

    Both factors are random, so the adapted model's states differ clearly from the base model's.
    """
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(model)
    width, heads = config.hidden_size, config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or width // heads
    outputs = {"q_proj": heads * head_dim, "v_proj": config.num_key_value_heads * head_dim}
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for layer in range(config.num_hidden_layers):
        for module, size in outputs.items():
            name = f"base_model.model.model.layers.{layer}.self_attn.{module}"
            weights[f"{name}.lora_A.weight"] = scale * torch.randn(rank, width, generator=generator)
            weights[f"{name}.lora_B.weight"] = scale * torch.randn(size, rank, generator=generator)
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "adapter_model.safetensors")
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(model),
        "r": rank,
        "lora_alpha": 2 * rank,
        "target_modules": list(outputs),
    }
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder
