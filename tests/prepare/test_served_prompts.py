"""In every template, each trained stretch follows exactly the prompt for that turn."""

import copy
import json
import random
import re

import numpy as np
import pytest

from hsdump.prepare.rows.conversation import RowError
from hsdump.store.dump.notes import objection
from support.masks import TRL_TEMPLATES, conversations, decode, encoders_of_templates
from support.twin_chats import AGAIN, TOOLS, call, result, turn

pytestmark = pytest.mark.slow
TEMPLATES = sorted(path.stem for path in TRL_TEMPLATES.glob("*.jinja"))
CHATS_PER_TEMPLATE = 4


@pytest.fixture(scope="module")
def encoder_for(tmp_path_factory):
    return encoders_of_templates(tmp_path_factory.mktemp("model"))


def random_chat(rng):
    """Every answer says `Answer N`, or calls for `PortN`, where N is its position."""
    messages = [turn("system", "Be brief.")] if rng.random() < 0.3 else []
    thinks, has_tools = rng.choice([0, 0.5, 1]), rng.random() < 0.3

    def add_answer(text, **more):
        thought = {"reasoning_content": f"Hm {len(messages)}."} if rng.random() < thinks else {}
        messages.append(turn("assistant", text, **thought, **more))

    for _ in range(rng.randint(1, 3)):
        messages.append(turn("user", f"Question {len(messages)}?"))
        if has_tools and rng.random() < 0.7:
            number = len(messages) % 10
            add_answer("", tool_calls=[call(number, f"Port{len(messages)}.")])
            messages.append(result(number))
        add_answer(rng.choice(["", "", "", "\n"]) + f"Answer {len(messages)}.")
    return {"messages": messages + [AGAIN] * (rng.random() < 0.2), "tools": has_tools and TOOLS}


def stock_prompts(tokenizer, name, row, position):
    """Yield the ids that Transformers gives as the prompt: by default, and in the answer's mode."""
    answers = [m for m in row["messages"] if m["role"] == "assistant"]
    thinks = "reasoning_content" in row["messages"][position]
    modes = {thinks, any("reasoning_content" in answer for answer in answers)}
    source = (TRL_TEMPLATES / f"{name}.jinja").read_text("utf-8")
    for switches in [{}, *({"enable_thinking": on, "thinking": on} for on in modes)]:
        for as_parts, as_json_text in ((False, False), (False, True), (True, False)):
            messages = copy.deepcopy(row["messages"][:position])
            for message in messages:
                if "reasoning_content" in message:
                    message["thinking"] = message["reasoning"] = message["reasoning_content"]
                if as_parts:
                    message["content"] = [{"type": "text", "text": message["content"]}]
                for each in message.get("tool_calls", []) if as_json_text else []:
                    each["function"]["arguments"] = json.dumps(each["function"]["arguments"])
            try:
                text = tokenizer.apply_chat_template(
                    messages,
                    tools=row["tools"] or None,
                    chat_template=source,
                    add_generation_prompt=True,
                    tokenize=False,
                    **switches,
                )
            except Exception:
                continue
            yield tokenizer.encode(text, add_special_tokens=False)


def check_chat(encoder, name, row):
    """Return how many answers were checked."""
    try:
        made = list(conversations(encoder, row).values())
    except RowError as error:
        made = [error]
    positions, tokenizer, is_complete = [], encoder.tokenizer, True
    for conversation in made:
        if isinstance(conversation, RowError) or objection(conversation.notes, ()):
            assert row["tools"] or row["messages"][0]["role"] == "system", (row, conversation)
            assert "not_as_served" not in getattr(conversation, "notes", ()), row
            is_complete = False
            continue
        ids = conversation.input_ids.tolist()
        edges = np.flatnonzero(np.diff(conversation.loss_mask.astype(int), prepend=0, append=0))
        for start, end in edges.reshape(-1, 2):
            (position,) = re.findall(r"(?:Answer |Port)(\d+)\.", decode(tokenizer, ids[start:end]))
            positions.append(int(position))
            prompts = stock_prompts(tokenizer, name, row, int(position))
            assert ids[:start] in prompts, (row, position, decode(tokenizer, ids[:start]))
    answers = [at for at, message in enumerate(row["messages"]) if message["role"] == "assistant"]
    assert positions == answers or not is_complete, row
    return len(positions)


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_trained_stretch_follows_its_prompt(encoder_for, name):
    rng, encoder = random.Random(name), encoder_for(name)
    rows = [random_chat(rng) for _ in range(CHATS_PER_TEMPLATE)]
    assert sum(check_chat(encoder, name, row) for row in rows)
