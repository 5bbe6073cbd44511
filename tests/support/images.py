"""Tiny random models that take images, each with its processor, and seeded rows for them."""

import atexit
import base64
import functools
import io
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np

from support.data import verify_strictly, write_jsonl
from support.models import COMMON

END = "<|end|>"
STEP_TOKENS = 32  # fewer than LLaVA's images have, and than the large one
_VIT = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
_VIT |= {"num_hidden_layers": 2, "image_size": 84, "patch_size": 14}
# For each family: what its template prints for an image, and its tokenizer's named tokens.
_MARKUP = {
    "qwen3_vl": (
        "<|vision_start|><|image_pad|><|vision_end|>",
        {
            "image_token": "<|image_pad|>",
            "video_token": "<|video_pad|>",
            "vision_start_token": "<|vision_start|>",
            "vision_end_token": "<|vision_end|>",
        },
    ),
    "llava": ("<image>\n", {"image_token": "<image>"}),
    "gemma3": ("<boi>", {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"}),
}


def template(image, *, images_first=False):
    """With `images_first` it moves a turn's images before its text, and takes only parts."""
    show = "{% if p.type == 'image' %}" + "{{ " + repr(image) + " }}{% endif %}"
    say = "{% if p.type == 'text' %}{{ p.text }}{% endif %}"
    loops = [show, say] if images_first else [show + say]
    parts = "".join("{% for p in m.content %}" + body + "{% endfor %}" for body in loops)
    if not images_first:
        parts = "{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    turn = "<|turn|>{{ m.role + '\\n' }}" + parts + END
    prompt = "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
    return "{% for m in messages %}" + turn + "{% endfor %}" + prompt


def _tokenizer(named):
    """A token for each byte, and as in Gemma for each run of up to four newlines."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    newlines = ["\n" * count for count in range(1, 5)]
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + newlines
    merges = [("\n", "\n"), ("\n\n", "\n\n"), ("\n\n", "\n")]
    backend = Tokenizer(
        models.BPE({p: n for n, p in enumerate(pieces)}, merges, byte_fallback=True)
    )
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    backend.add_special_tokens(["<pad>", "<|turn|>", END, *named.values()])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=END, pad_token="<pad>", extra_special_tokens=named
    )


def _qwen3_vl(tokenizer, source):
    import transformers

    patches = {"patch_size": 16, "merge_size": 2, "temporal_patch_size": 2}
    size = {"shortest_edge": 64 * 64, "longest_edge": 512 * 512}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}
    tower = {"depth": 3, "num_heads": 2, "out_hidden_size": 128, "deepstack_visual_indexes": [0, 1]}
    config = {
        "text_config": COMMON
        | {"head_dim": 32, "rope_parameters": rope | {"mrope_interleaved": True}},
        "vision_config": {"hidden_size": 64, "intermediate_size": 64, **tower},
        **{f"{name}_id": getattr(tokenizer, f"{name}_id") for name in _MARKUP["qwen3_vl"][1]},
    }
    tokenizer.chat_template = source
    return config, transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(size=size, **patches),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(**patches),
        chat_template=source,
    )


def _llava(tokenizer, source):
    import transformers

    config = {
        "text_config": dict(COMMON),
        "vision_config": _VIT | {"model_type": "clip_vision_model"},
    }
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 84}, crop_size=84)
    return config | {"image_token_index": tokenizer.image_token_id}, transformers.LlavaProcessor(
        images, tokenizer, 14, "default", chat_template=source, num_additional_image_tokens=1
    )


def _gemma3(tokenizer, source):
    import transformers

    config = {"text_config": COMMON | {"head_dim": 32}, "vision_config": dict(_VIT)}
    names = ("image_token", "boi_token", "eoi_token")
    config |= {f"{name}_index": getattr(tokenizer, f"{name}_id") for name in names}
    images = transformers.Gemma3ImageProcessor(size={"height": 84, "width": 84})
    processor = transformers.Gemma3Processor(images, tokenizer, source, image_seq_length=9)
    return config | {"mm_tokens_per_image": 9}, processor


@functools.cache
def image_model(family):
    """The model's folder, made once per process."""
    import torch
    from safetensors.torch import load_file, save_file
    from transformers import AutoConfig, AutoModelForImageTextToText

    image, named = _MARKUP[family]
    source = template(image, images_first=family == "llava")
    make = {"qwen3_vl": _qwen3_vl, "llava": _llava, "gemma3": _gemma3}[family]
    config, processor = make(_tokenizer(named), source)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **config))
    for name, parameter in model.named_parameters():
        if "mm_input_projection" in name:  # it starts as zeros, which would hide the image
            torch.nn.init.normal_(parameter, std=0.1)
    folder = Path(tempfile.mkdtemp(prefix=f"tiny-{family}-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    model.to(torch.bfloat16).save_pretrained(folder)
    processor.save_pretrained(folder)
    # As published checkpoints have the tower's weights, which is what vLLM loads.
    weights = load_file(file := folder / "model.safetensors")
    tower = re.compile(r"^vision_tower\.(?!vision_model)")
    weights = {tower.sub("vision_tower.vision_model.", n): w.clone() for n, w in weights.items()}
    save_file(weights, file, {"format": "pt"})
    return folder


def picture(seed, size=(96, 64), kind="PNG", mode="RGB", **options):
    """An image file's bytes: a few blocks of colour, so that resizing keeps images apart."""
    from PIL import Image

    blocks = np.random.default_rng(seed).integers(0, 256, (3, 4, 4), np.uint8)
    image = Image.fromarray(blocks).resize(size, Image.NEAREST).convert(mode)
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def turn(role, *parts):
    """A part that is bytes becomes an image in a data URL, and one that is a Path an image file."""

    def part(value):
        if isinstance(value, str):
            return {"type": "text", "text": value}
        url = data_url(value) if isinstance(value, bytes) else str(value)
        return {"type": "image_url", "image_url": {"url": url}}

    return {"role": role, "content": list(map(part, parts))}


def chat(name, *parts, answer="A few blocks of colour."):
    return {"id": name, "messages": [turn("user", *parts), turn("assistant", answer)]}


def image_rows(folder):
    """The cases that an engine must get right. The files that they name are put in the folder."""
    folder.mkdir(exist_ok=True)
    (folder / "one.png").write_bytes(picture(1))
    upright = bytes.fromhex(
        "45786966 0000 4d4d002a 00000008 0001 0112 0003 00000001 00060000 00000000"
    )
    (folder / "turned.jpg").write_bytes(picture(4, (160, 64), "JPEG", exif=upright))
    one, ask, long = Path("one.png"), "What is this?", "Say what you see here. " * 6
    later = chat("later", "Wait for it.")
    later["messages"] += chat(None, Path("turned.jpg"), "And now?")["messages"]
    return [
        chat("one", one, ask),
        chat("other-of-one-size", picture(2), ask),
        chat("one-asked-again", one, long + "Which colours?"),
        chat("one-asked-thrice", one, long + "Which shapes?"),
        chat("two-in-a-turn", one, picture(2), ask),
        chat("two-swapped", picture(2), one, ask),
        chat("one-then-a-third", one, picture(3, mode="RGBA"), ask),
        chat("large", ask, picture(5, (384, 320)), "Look closely."),
        later,
        chat("text", "Nothing to see, only to read."),
    ]


def image_job_flags(folder, root):
    """For a launcher, with units of a conversation or two. The dump must lie in the folder."""
    flags = ["--model", image_model("qwen3_vl"), "--output-dir", root, "--engine", "transformers"]
    rows = write_jsonl(folder / "rows.jsonl", image_rows(folder))
    return [*map(str, flags), "--input-file", str(rows), "--shard-size", "200KB"]


def own_inputs(processor, row, folder=None):
    """What Transformers makes of a row of `turn`s, with no help from hsdump."""
    from PIL import Image, ImageOps

    def with_pixels(part):
        if part["type"] == "text":
            return part
        url = part["image_url"]["url"]
        data = base64.b64decode(url.partition(",")[2]) or (folder / url).read_bytes()
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGBA")
        white = Image.new("RGBA", image.size, "white")
        return {"type": "image", "image": Image.alpha_composite(white, image).convert("RGB")}

    turns = [t | {"content": list(map(with_pixels, t["content"]))} for t in row["messages"]]
    return processor.apply_chat_template(
        turns, tokenize=True, return_dict=True, return_tensors="pt"
    )


def assert_images_match(root, rows):
    """The dump has `image_rows`, with the ids and the states that Transformers makes of them."""
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    import hsdump
    from hsdump.store.dump.settings import DumpSettings

    settings, items = DumpSettings.of(root), {i["conversation_id"]: i for i in hsdump.open(root)}
    processor = AutoProcessor.from_pretrained(settings.model, **settings.mm_processor_kwargs)
    model = AutoModelForImageTextToText.from_pretrained(settings.model, dtype=torch.float32).model
    for row in rows:
        inputs = own_inputs(processor, row, root.parent)
        item = items[row["id"]]
        assert item["input_ids"].tolist() == inputs["input_ids"][0].tolist()
        with torch.no_grad():
            true = model(**inputs).last_hidden_state[0]
        assert torch.cosine_similarity(item["hidden_states"].float(), true).min() > 0.999, row["id"]
    one, other = items["one"], items["other-of-one-size"]
    assert torch.equal(one["input_ids"], other["input_ids"])
    assert torch.cosine_similarity(one["hidden_states"], other["hidden_states"]).min() < 0.99
    result = verify_strictly(root)  # every layer
    assert (result.faults, result.num_compared) == ([], len(rows))
