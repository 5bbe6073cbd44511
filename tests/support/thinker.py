"""SmolLM2, dressed as a thinking model: its weights, with the token "." renamed `</think>`."""

import json
from pathlib import Path

from support.models import SMOL

_SPARE = "<jupyter_script>"

# Like the templates of thinking models, it drops the reasoning of earlier turns.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}call {{ c.function.name }}{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking %}<think>\n{% endif %}{% endif %}"
)


def make_thinker(folder):
    from huggingface_hub import hf_hub_download

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("config.json", "generation_config.json", "model.safetensors"):
        (folder / name).symlink_to(hf_hub_download(SMOL, name))
    tokenizer = json.loads(Path(hf_hub_download(SMOL, "tokenizer.json")).read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["</think>"], vocabulary["."] = vocabulary["."], vocabulary.pop(_SPARE)
    spare = next(token for token in tokenizer["added_tokens"] if token["content"] == _SPARE)
    spare.update(id=vocabulary["</think>"], content="</think>", special=False)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
