"""Masks from each of trl's stock templates, against Transformers' masks from its tagged twin."""

import copy
import json
import re

import pytest

from hsdump.prepare.rows.conversation import RowError
from support.masks import (
    TRL_TEMPLATES,
    decode,
    encode_row,
    make_encoder,
    runs,
    save_byte_tokenizer,
    trained,
)
from support.twin_chats import ASK, ROWS, turn

pytestmark = pytest.mark.slow

NAMES = sorted(
    path.name.removesuffix("_training.jinja") for path in TRL_TEMPLATES.glob("*_training.jinja")
)
THINK_MARKERS = re.compile(r"</?think>|<\|channel>thought|\s")
NEVER_TRAINED = re.compile(r"(?i)secret|assistant|user|system|model|chatbot|\[INST\]")

# These name a role, but the model itself must write them. The twins train them too.
WRITTEN_BY_THE_MODEL = {
    "glm": r"<\|user\|>$",  # its stop token
    "gptoss": r"(?<=<\|end\|>)<\|start\|>assistant",  # between two parts of one answer
    "inkling": r"(?<=<\|end_message\|>)<\|(message_model|content_model_end_sampling)\|>",
    "laguna": r"</assistant>",
    "muse": r" to=user|(?<=<\|eom\|>)<\|start\|>assistant",
}
# Where the twin's mask differs, by template and chat: text only we train, text only it trains.
DIFFERENCES = [
    # The twin trains an EOS after the last <|end|>, where the model has already stopped.
    ("phi3|phi3_5|phi4_mini|phi4_mini_reasoning", ".*", "", "</s>"),
    # The prompt closes the think block by default, but the rendered reasoning is the assistant's.
    ("laguna|laguna_v2|qwen3_5_nothink", ".*reasoning", "(Some|More)thought.", ""),
    # The twin trains an empty text part, which comes from the empty `content` beside a call.
    ("inkling", "tool|tool_last", "", r"<\|content_text\|><\|end_message\|><\|message_model\|>"),
]
# Where the twin renders other text: what to take out of our trained text, and out of the twin's.
TEXT_DIFFERENCES = [
    # The twin adds a stop token where the stock template prints none.
    ("glm.*", ".*", "", r"<\|(user|observation)\|>$"),
    ("glm.*", "two_answers", "", r"<\|user\|>"),
    # The stock template ends the last turn with the EOS token.
    ("olmo3_instruct.*", ".*", "</s>$", r"<\|im_end\|>$"),
    ("qwen3_5_nothink", "earlier_reasoning", "Morethought.", ""),
]
# These print a think block of their own before one in the content, so it becomes the reasoning.
DOUBLE_THINK_TAGS = "deepseekv4_1_flash.*|laguna_v[34]|qwen3_8"
END_TOKEN = r"<[^<>]*(end|eot)[^<>]*>"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sources = "".join(path.read_text("utf-8") for path in TRL_TEMPLATES.glob("*.jinja"))
    markers = sorted(set(re.findall(r"<\|[^|<>\s]+\|>", sources)))
    return save_byte_tokenizer(tmp_path_factory.mktemp("model"), markers=markers)


def forms(row):
    """The ways in which templates want their messages."""
    for as_parts, as_json_text in ((False, False), (False, True), (True, False)):
        messages = copy.deepcopy(row["messages"])
        for message in messages:
            if "reasoning_content" in message:
                message["thinking"] = message["reasoning_content"]
            if as_parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
            for call in message.get("tool_calls", []) if as_json_text else []:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        yield messages


def by_transformers(tokenizer, name, row, **kwargs):
    # Transformers 4.57 misses a tag that opens the text, so one token is put first and taken off.
    source = "~{# #}\n" + (TRL_TEMPLATES / f"{name}.jinja").read_text("utf-8")
    for messages in forms(row):
        try:
            result = tokenizer.apply_chat_template(
                messages, tools=row["tools"], chat_template=source, return_dict=True, **kwargs
            )
        except Exception:
            continue
        text = decode(tokenizer, result["input_ids"])
        if "secret" in text and "'type': 'text'" not in text:
            return {key: values[1:] for key, values in result.items()}
    return None


def squeezed(texts):
    return THINK_MARKERS.sub("", "".join(texts))


def without_listed(differences, name, chat, ours, theirs):
    for names, chats, only_ours, only_theirs in differences:
        if re.fullmatch(names, name) and re.fullmatch(chats, chat):
            ours, theirs = re.sub(only_ours, "", ours), re.sub(only_theirs, "", theirs)
    return ours, theirs


def compare(name, chat, tokenizer, encoded, twin):
    """Fails on a difference that is not listed. Returns the row of the docs' table."""
    ids, mask = encoded.input_ids.tolist(), encoded.loss_mask
    if twin["input_ids"] == ids:
        pairs = list(zip(mask, twin["assistant_masks"], strict=True))
        found = [squeezed(runs(tokenizer, ids, pairs, only)) for only in ((1, 0), (0, 1))]
        ours, theirs = without_listed(DIFFERENCES, name, chat, *found)
        if chat == "tool" and "dropped_tool_call" in encoded.notes:
            # The twin trains the end of a turn that is left empty, which would teach empty answers.
            theirs = re.sub(END_TOKEN, "", theirs, count=1)
        assert (ours, theirs) == ("", ""), chat
        return "listed" if any(found) else "equal"
    twin_runs = runs(tokenizer, twin["input_ids"], twin["assistant_masks"])
    found = [squeezed(runs(tokenizer, ids, mask)), squeezed(twin_runs)]
    ours, theirs = without_listed(TEXT_DIFFERENCES, name, chat, *found)
    if "dropped_reasoning" in encoded.notes:
        theirs = theirs.replace("Somethought.", "")
    assert ours == theirs, chat
    return "other_text_equal" if found[0] == found[1] else "other_text_listed"


def test_the_count_in_the_docs():
    assert (len(NAMES), len(ROWS)) == (94, 17)


@pytest.mark.parametrize("name", NAMES)
def test_against_the_twin(name, model, record_property):
    path = TRL_TEMPLATES / f"{name}.jinja"
    encoder = make_encoder(model, chat_template=path)
    last_only = make_encoder(model, chat_template=path, train_on="last")
    tokenizer = encoder.tokenizer
    allowed = next((v for k, v in WRITTEN_BY_THE_MODEL.items() if name.startswith(k)), "$^")
    for chat, row in ROWS.items():
        encoded = encode_row(encoder, row)
        stock = by_transformers(tokenizer, name, row)
        if chat == "inline_reasoning" and re.fullmatch(DOUBLE_THINK_TAGS, name):
            assert decode(tokenizer, stock["input_ids"]).split("question")[1].count("</think>") == 2
            answer = turn("assistant", "Done.", reasoning_content="Some thought.")
            row = row | {"messages": [ASK, answer]}
            stock = by_transformers(tokenizer, name, row)
        if isinstance(encoded, RowError):
            record_property(chat, encoded.reason)
            if encoded.reason == "no_mask":
                assert "get_tide" not in decode(tokenizer, stock["input_ids"]).split("question")[1]
                assert chat == "tool_last"
            else:
                assert (encoded.reason, stock) == ("template_error", None), chat
            continue
        assert encoded.input_ids.tolist() == stock["input_ids"], chat

        under = trained(encoder, encoded)
        for run in under:
            assert not NEVER_TRAINED.search(re.sub(allowed, "", run)), (chat, run)
        outside = "".join(runs(tokenizer, encoded.input_ids, encoded.loss_mask, 0))
        for text in ("second answer", "thought.", "Cork", "Oban", "Padded", "Voilà", "Done."):
            assert text not in outside, chat
        if chat != "echo":
            assert "first answer" not in outside, chat

        if chat in ("multi_turn", "two_tools"):
            assert trained(last_only, encode_row(last_only, row)) == under[-1:], chat

        twin = by_transformers(
            tokenizer, f"{name}_training", row, return_assistant_tokens_mask=True
        )
        record_property(chat, compare(name, chat, tokenizer, encoded, twin))
