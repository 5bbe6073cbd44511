"""A tiny target, a dump of its greedy replies, and drafters that guess some of its tokens."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from support.data import write_jsonl
from support.masks import save_byte_tokenizer
from support.models import tiny_model
from support.trainer_dumps import hsdump_cli
from support.training import MODELOPT_SCRIPT, draft_config

LAYERS = 2, 5, 7  # of 8. vLLM's default is 2, 4 and 5.
VOCAB_SIZE, DRAFT_VOCAB_SIZE = 264, 48
PROMPT_TOKENS, REPLY_TOKENS = 32, 48
WINDOW = 16  # of speculators' drafters
ROPE_BASE = 1000.0  # no default, so that a config which loses it is wrong
TEMPLATE = "{% for turn in messages %}{{ turn.content }}</s>{% endfor %}"
_WORDS = range(100, 100 + DRAFT_VOCAB_SIZE - 8)


def small_target(folder):
    """A random Llama that writes only a few tokens, so that a drafter learns it in seconds."""
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    shape |= {"rope_theta": ROPE_BASE}
    source = tiny_model(dtype="float32", vocab_size=VOCAB_SIZE, initializer_range=0.06, **shape)
    save_byte_tokenizer(shutil.copytree(source, folder), template=TEMPLATE)
    weights = load_file(folder / "model.safetensors")
    head = torch.zeros_like(weights["lm_head.weight"])
    head[_WORDS] = 8 * weights["lm_head.weight"][_WORDS]
    weights["lm_head.weight"] = head
    weights["model.embed_tokens.weight"] *= 5
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def dump_of_replies(root, target, count=320):
    """Two sources of prompts, with the target's greedy replies."""
    from transformers import AutoModelForCausalLM

    seeded = torch.Generator().manual_seed(0)
    prompts = torch.randint(_WORDS.start, _WORDS.stop, (count, PROMPT_TOKENS), generator=seeded)
    model = AutoModelForCausalLM.from_pretrained(target)
    chats = model.generate(prompts, max_new_tokens=REPLY_TOKENS, do_sample=False).tolist()
    mask = [0] * PROMPT_TOKENS + [1] * REPLY_TOKENS
    rows = [{"id": n, "input_ids": ids, "loss_mask": mask} for n, ids in enumerate(chats)]
    flags = ["--model", target, "--engine", "transformers", "--output-dir", root]
    for name, part in ("even", rows[::2]), ("odd", rows[1::2]):
        flags += ["--input-file", write_jsonl(root.with_name(f"{name}.jsonl"), part)]
    assert hsdump_cli("run", *flags, "--layers", ",".join(map(str, LAYERS))) == 0
    return root


def training_words(trainer, algorithm, dump, folder):
    """`hsdump train` into out/, for a few seconds."""
    own = {"speculators": _speculators, "specforge": _specforge, "modelopt": _modelopt}[trainer]
    script = ["--script", MODELOPT_SCRIPT] if trainer == "modelopt" else []
    folder.mkdir(exist_ok=True)
    return "train", trainer, dump, *script, "--holdout", 0.15, "--", *own(algorithm, dump, folder)


def _speculators(algorithm, dump, folder):
    words = ["--speculator-type", algorithm, "--save-path", "out", "--total-seq-len", 96]
    words += ["--epochs", 1, "--lr", 0.005, "--draft-vocab-size", DRAFT_VOCAB_SIZE]
    words += ["--sliding-window", WINDOW, "--num-layers", 1, "--log-freq", 100]
    dflash = ["--mask-token-id", 0, "--block-size", 4, "--max-anchors", 48]
    return words + (dflash if algorithm == "dflash" else [])


def _specforge(algorithm, dump, folder):
    target = dump.with_name("target")
    if algorithm == "eagle3":
        own = {"draft_vocab_size": DRAFT_VOCAB_SIZE}
        config = draft_config(folder, target, "LlamaForCausalLMEagle3", **own)
    else:
        own = {"model_type": "qwen3", "block_size": 4, "dflash_config": {"mask_token_id": 0}}
        config = draft_config(folder, target, "DFlashDraftModel", **own)
    training = [f"strategy={algorithm}", "num_epochs=1", "batch_size=2", "learning_rate=0.005"]
    training += ["ttt_length=3", "num_anchors=24", "log_interval=100"]
    return ["output_dir=out", config, *(f"training.{setting}" for setting in training)]


def _modelopt(algorithm, dump, folder):
    shape = ["num_attention_heads=2", "num_key_value_heads=2", "intermediate_size=128"]
    shape += ["head_dim=32", f"draft_vocab_size={DRAFT_VOCAB_SIZE}"]
    own = ["use_torch_compile=false", *(f"architecture_config.{setting}" for setting in shape)]
    training = ["num_train_epochs=1", "output_dir=out", "warmup_steps=0", "report_to=none"]
    training += ["per_device_train_batch_size=2", "learning_rate=0.005", "disable_tqdm=true"]
    return [
        *("--config", f"general/speculative_decoding/{algorithm}"),
        *(f"training.{setting}" for setting in training),
        *(f"eagle.eagle_{setting}" for setting in own),
    ]


def with_mistake(servable, folder, mistake):
    """A copy of a servable folder, with a wrong `layers`, `rope` or `vocabulary`."""
    shutil.copytree(servable, folder)
    config = json.loads((folder / "config.json").read_text())
    if mistake == "layers":
        config["eagle_aux_hidden_state_layer_ids"] = [layer - 1 for layer in LAYERS]
    elif mistake == "rope":
        decoder = config.get("transformer_layer_config", config)
        for holder in decoder, decoder.get("rope_parameters") or {}:
            if "rope_theta" in holder:
                holder["rope_theta"] /= 100
    else:
        weights = load_file(folder / "model.safetensors")
        own = torch.arange(DRAFT_VOCAB_SIZE)
        order = torch.randperm(DRAFT_VOCAB_SIZE, generator=torch.Generator().manual_seed(0))
        weights["d2t"] = (weights["d2t"] + own)[order] - own
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder
