"""A reply's chain of thought is found by its own family's markers, for every template at hand."""

import datetime
import re

import pytest

from hsdump.jobs.generate.reasoning import ChainMarkers, ReplyParts
from hsdump.prepare.chat.template import Template
from support.masks import TRL_TEMPLATES, save_byte_tokenizer

USER = {"role": "user", "content": "Is basil hardy?"}
CHAIN, ANSWER = "Frost kills it.\n\nSo no.", "No, it is not."
SOURCES = {
    path.stem: path.read_text()
    for path in sorted(TRL_TEMPLATES.glob("*.jinja"))
    if "training" not in path.stem and re.search("reasoning|thinking", path.read_text())
}


@pytest.fixture(scope="module")
def template_of(tmp_path_factory):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(save_byte_tokenizer(tmp_path_factory.mktemp("words")))
    thinking = {"enable_thinking": True, "thinking": True}
    return lambda name: Template(tokenizer, SOURCES[name], thinking, datetime.date(2030, 1, 1))


@pytest.mark.slow
def test_what_a_template_prints_is_split_as_it_was_given(template_of):
    openings = set()
    for name in SOURCES:
        template = template_of(name)
        prompt = template.probe([USER], prompt=True)
        whole = template.probe(
            [USER, {"role": "assistant", "reasoning_content": CHAIN, "content": ANSWER}]
        )
        if CHAIN not in whole:
            continue
        markers = ChainMarkers.of(template)
        openings.add(markers.opening)
        # The reply is what follows the prompt, without the token that ends it.
        after_user = [text.partition(USER["content"])[2] for text in (prompt, whole)]
        assert after_user[1].startswith(after_user[0]), name
        reply = after_user[1].removeprefix(after_user[0]).rstrip()
        reply = re.sub(r"(?<=[>.\n])<[^<>]+>$", "", reply).rstrip()
        assert markers.split(prompt, reply) == ReplyParts(CHAIN, ANSWER), name
        still_open = reply[: reply.index(CHAIN) + 5]
        assert markers.split(prompt, still_open) == ReplyParts(CHAIN[:5], "", closed=False), name
    assert len(openings) >= 6


@pytest.mark.parametrize(
    ("name", "reply", "parts"),
    [
        ("gemma4", "<|channel>thought\nHm\n<channel|>Yes", ReplyParts("Hm", "Yes")),
        ("gemma4_v2", "<|channel>thought\nHm", ReplyParts("thought\nHm", "", closed=False)),
        ("gptoss", "<|channel|>final<|message|>Yes", ReplyParts("", "Yes")),
        ("inkling", "<|content_text|>Yes<|end_message|>", ReplyParts("", "Yes")),
    ],
)
def test_what_a_template_prints_only_before_a_call_or_never(template_of, name, reply, parts):
    template = template_of(name)
    assert ChainMarkers.of(template).split(template.probe([USER], prompt=True), reply) == parts


@pytest.mark.parametrize(
    ("prompt", "reply", "parts"),
    [
        ("", "Plain </think> text", ReplyParts("", "Plain </think> text")),
        ("", "<think>\nHm\n</think>\n\nYes", ReplyParts("Hm", "Yes")),
        ("<think>\n", "Hm</think>Yes</think>", ReplyParts("Hm", "Yes</think>")),
        ("<think>\n", "Hm", ReplyParts("Hm", "", closed=False)),
        ("<think>\n\n</think>\n\n", "Yes", ReplyParts("", "Yes")),
        ("", "<seed:think>Hm</seed:think>Yes", ReplyParts("Hm", "Yes")),
        ("[/INST][THINK]", "Hm[/THINK]Yes", ReplyParts("Hm", "Yes")),
        ("", "<b>Bold</b> text", ReplyParts("", "<b>Bold</b> text")),
    ],
)
def test_a_pair_of_tags_needs_no_template(prompt, reply, parts):
    assert ChainMarkers().split(prompt, reply) == parts
