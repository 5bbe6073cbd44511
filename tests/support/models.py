"""Tiny random models, saved from Transformers' own configs. Few have a tokenizer."""

import atexit
import copy
import functools
import shutil
import string
import tempfile
from pathlib import Path

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE = 512
DEPTH = 8  # so `eagle3` is layers 2, 4 and 5

COMMON = {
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
    # From here on, every expert is used: rounding makes a random router choose others.
    "mistral": {"head_dim": 32, "sliding_window": 64},
    "phi": {},
    "phi3": {},
    "apertus": {},
    "olmo2": {},
    "granite": {"embedding_multiplier": 12.0, "residual_multiplier": 0.22},
    "mixtral": {"num_local_experts": 2},
    "gpt_oss": {"head_dim": 64, "num_local_experts": 4, "sliding_window": 64},
    "cohere2_moe": {"head_dim": 32, "num_experts": 4, "num_experts_per_tok": 4},
    "glm4_moe": {"head_dim": 32, "n_routed_experts": 2, **_EXPERTS},
    "llama4_text": {
        "head_dim": 32,
        "intermediate_size_mlp": 256,
        "attention_chunk_size": 128,
        "moe_layers": [],
        "interleave_moe_layer_step": 100,
    },
}
_TOWER = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
_VIT = _TOWER | {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
_MARKS = {"image_token_id": 510, "video_token_id": 511}
MULTIMODAL = {
    "llava": {"text_config": {}, "vision_config": _VIT, "image_token_index": 510},
    "mistral3": {"text_config": {"head_dim": 32}, "vision_config": _VIT, "image_token_index": 510},
    "qwen3_5": {
        "text_config": {
            "head_dim": 256,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "initializer_range": 0.02,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 1e6,
                "partial_rotary_factor": 0.25,
                "mrope_section": [11, 11, 10],
                "mrope_interleaved": True,
            },
        },
        "vision_config": _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 128},
        **_MARKS,
    },
    "gemma4": {
        "text_config": {
            "head_dim": 64,
            "global_head_dim": 64,
            "hidden_size_per_layer_input": 16,
            "vocab_size_per_layer_input": VOCAB_SIZE,
            "sliding_window": 64,
            "pad_token_id": 0,
        },
        "vision_config": _TOWER | {"num_attention_heads": 2, "num_key_value_heads": 2},
        **_MARKS,
    },
}


@functools.cache
def tiny_model(family="llama", seed=0, dtype="bfloat16", **overrides):
    """The model's folder, made once per process."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    torch.manual_seed(seed)
    if whole := MULTIMODAL.get(family):
        text = {"text_config": COMMON | whole["text_config"] | overrides}
        config = AutoConfig.for_model(family, **copy.deepcopy(whole | text))
        model = AutoModelForImageTextToText.from_config(config)
    else:
        config = AutoConfig.for_model(family, **COMMON | FAMILIES[family] | overrides)
        model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name or "ln_" in name:  # else a skipped norm would only change the scale
                parameter.add_(torch.rand_like(parameter) - 0.5)
    folder = Path(tempfile.mkdtemp(prefix=f"tiny-{family}-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    if whole:  # vLLM loads one for these
        from support.masks import save_byte_tokenizer

        save_byte_tokenizer(folder)
    return folder


def save_tiny_bert(folder, architecture):
    """A pooling model, and its tokenizer, which spells words in small letters."""
    import torch
    import transformers

    pieces = [mark + letter for mark in ("", "##") for letter in string.ascii_lowercase]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces]
    tokenizer = transformers.BertTokenizer(vocab={token: at for at, token in enumerate(tokens)})
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    shape = {"num_hidden_layers": 2, "num_key_value_heads": 4, "max_position_embeddings": 64}
    config = transformers.BertConfig(**COMMON | shape | {"initializer_range": 0.2}, num_labels=1)
    model = getattr(transformers, architecture)(config).eval()
    model.save_pretrained(folder)
    return model, tokenizer


def edited_model(source, folder, edit):
    """A copy of a model folder, after `edit(weights)`."""
    from safetensors.torch import load_file, save_file

    shutil.copytree(source, folder)
    weights = load_file(source / "model.safetensors")
    edit(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder
