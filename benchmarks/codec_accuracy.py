"""What each lossy --dtype costs on real weights, beside other ways of choosing fp8's scales.

    python benchmarks/codec_accuracy.py MODEL [MODEL ...]

The cosine is of each state with its bf16 original. KL is that of the teacher's next-token
distribution, in nats, when the last state is stored before the norm and the norm is applied later.
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hsdump.common.layers import resolve_layers
from hsdump.store.codecs.fp8 import FP8_MAX
from hsdump.store.states.layout import PRE
from hsdump.store.states.norm import final_norm_modules

ROOT = Path(__file__).parents[1]
CHATS = ROOT / "examples" / "chats.jsonl"
sys.path.insert(0, str(ROOT / "tests"))

from support.codecs import round_trip  # noqa: E402


def scaled(states, dims, block=None):
    """Round [T, S, H] to e4m3 and back, with one scale for all values along `dims`."""
    x = states.float() if block is None else states.float().unflatten(-1, (-1, block))
    scale = x.abs().amax(dims, keepdim=True) / FP8_MAX
    return ((x / scale).to(torch.float8_e4m3fn).float() * scale).reshape(states.shape).bfloat16()


def measure(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    layers = resolve_layers("eagle3", model.config.num_hidden_layers)
    norm, inputs = final_norm_modules(model.base_model)[-1], []
    hook = norm.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    chats = []
    for line in CHATS.read_text().splitlines():
        text = tokenizer.apply_chat_template(json.loads(line)["messages"], tokenize=False)
        ids = torch.tensor([tokenizer.encode(text, add_special_tokens=False)])
        hidden = model.base_model(ids, output_hidden_states=True, use_cache=False).hidden_states
        chats.append(torch.stack([*(hidden[k] for k in layers), inputs.pop()], 2)[0].bfloat16())
    hook.remove()

    def log_probabilities(states):
        logits = model.lm_head(norm(states[:, -1].float()))
        return (logits / getattr(model.config, "logits_scaling", 1)).log_softmax(-1)

    ways = {
        "int4": lambda states: round_trip("int4", states),
        "fp8": lambda states: round_trip("fp8", states),
        "fp8, per conversation": lambda states: scaled(states, (0, 1, 2)),
        "fp8, per token": lambda states: scaled(states, (1, 2)),
        "fp8, per 64 channels": lambda states: scaled(states, -1, block=64),
    }
    whole = torch.cat(chats)
    teacher = log_probabilities(whole)
    print(f"\n{name}: {len(whole):,} tokens, largest value {whole.abs().max().item():,.0f}\n")
    print(f"| Stored as | {' | '.join(map(str, (*layers, PRE)))} | Lowest token | Mean KL |")
    print("| ---" * (len(layers) + 4) + " |")
    for label, way in ways.items():
        back = torch.cat([way(states) for states in chats])
        cosines = torch.cosine_similarity(back.double(), whole.double(), dim=-1)
        kl = (teacher.exp() * (teacher - log_probabilities(back))).sum(-1).mean()
        means = " | ".join(f"{value:.5f}" for value in cosines.mean(0))
        print(f"| {label} | {means} | {cosines.min():.5f} | {kl:.4f} |")


if __name__ == "__main__":
    with torch.inference_mode():
        for model_name in sys.argv[1:]:
            measure(model_name)
