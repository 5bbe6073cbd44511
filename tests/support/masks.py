"""Helpers for mask tests: trl's templates, a small tokenizer, and masks as readable text."""

import importlib.util
import itertools
import re
from pathlib import Path

from hsdump.common.options import ModelOptions
from hsdump.prepare.chat.encoder import Encoder
from hsdump.prepare.chat.options import TokenOptions
from hsdump.prepare.rows.options import InputOptions
from hsdump.prepare.rows.rows import parse_row

FIXTURES = Path(__file__).parents[1] / "fixtures" / "inputs"
# Found without importing trl, which needs a particular version of Transformers.
TRL_TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"


def save_byte_tokenizer(folder, *, markers=(), adds_bos=False, template=None, merges=()):
    """One token for each byte, marker or merge, so a mask is exact to the character."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {text: at for at, text in enumerate([*alphabet, *map("".join, merges)])}
    backend = Tokenizer(models.BPE(vocabulary, list(merges)))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", *markers])
    if adds_bos:
        bos = ("<s>", backend.token_to_id("<s>"))
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[bos])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


def make_encoder(model, **options):
    return Encoder(ModelOptions(model=model), TokenOptions(**options))


def encoders_of_templates(folder):
    """Return a function from a template's name to an encoder. They share one tokenizer.

    That joins blank lines, and a space to a word, as real ones do.
    """
    sources = "".join(path.read_text("utf-8") for path in TRL_TEMPLATES.glob("*.jinja"))
    markers = sorted(set(re.findall(r"<\|[^|<>\s]+\|>", sources)))
    model = save_byte_tokenizer(folder, markers=markers, merges=[("Ċ", "Ċ"), ("Ġ", "A")])
    tokenizer = make_encoder(model).tokenizer

    def encoder_for(name, **options):
        encoder = make_encoder(model, chat_template=TRL_TEMPLATES / f"{name}.jinja", **options)
        encoder._tokenizer = tokenizer  # loading it takes longer than a test
        return encoder

    return encoder_for


def encode_row(encoder, row):
    parsed = parse_row(row, InputOptions(input_file="unused"), native=encoder.native_names)
    return encoder.encode([parsed])[0]


def conversations(encoder, row):
    """What a plan makes of a row, by the suffix of the id."""
    parsed = parse_row(row, InputOptions(input_file="unused"), native=encoder.native_names)
    split = encoder.split(parsed)
    return dict(zip(split, encoder.encode(list(split.values())), strict=True))


def decode(tokenizer, ids):
    return tokenizer.decode([int(each) for each in ids], clean_up_tokenization_spaces=False)


def runs(tokenizer, ids, mask, value=1):
    """The text of each run of tokens whose mask is `value`."""
    groups = itertools.groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1])
    return [decode(tokenizer, [id_ for id_, _ in run]) for key, run in groups if key == value]


def trained(encoder, encoded):
    return runs(encoder.tokenizer, encoded.input_ids, encoded.loss_mask)
