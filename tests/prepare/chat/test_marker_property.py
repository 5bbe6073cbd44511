"""A marker in any text of any row form is on the right side of the mask, or it is reported."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hsdump.store.dump.notes import subject
from support.masks import TRL_TEMPLATES, encode_row, make_encoder, runs, save_byte_tokenizer

TEMPLATES = "smollm2 qwen2_5 qwen3 gptoss gemma4 olmo3_instruct llama3_1_v2 phi4_mini"
FLAGS = "weight loss train step_loss_mask loss_weight loss_mask trainable loss_scale"
STRAYS = "input context system answer notes history thinking documents extra"
DROPPED = {
    "text": {"dropped_turn"},
    "reasoning": {"dropped_reasoning"},
    "argument": {"dropped_tool_call", "dropped_argument"},
    "tool": {"dropped_tools"},
}


class Row:
    """Draws a row. Every text in it is a marker, with its side and the notes that may excuse it."""

    def __init__(self, draw):
        self.pick = lambda *choices: draw(st.sampled_from(choices))
        self.markers = {}
        self.data = self.pick(self.messages, self.pairs, self.prompt, self.alpaca, self.plain)()
        name = self.pick(*STRAYS.split())
        is_taken = name in self.data or (name == "input" and "text" in self.data)  # as a prompt
        if self.pick(True, False) and not is_taken:
            nested = self.pick(True, False)
            text = self.text(False, "metadata." * nested + name)
            is_used = not nested and name == "history" and "messages" not in self.data
            if is_used and "text" not in self.data and "conversation" not in self.data:
                text = [[text, self.text(True)]]
            self.data |= {"metadata": self.packed({name: text})} if nested else {name: text}

    def text(self, is_trained, kind="text"):
        marker = f"Mk{len(self.markers)}x"
        self.markers[marker] = is_trained, DROPPED.get(kind, {kind, "dropped_turn"})
        return f"{marker} and a few words"

    def packed(self, value):
        return self.pick(lambda value: value, json.dumps, repr)(value)

    def turn(self, roles, content, **more):
        keys = self.pick(("role", "content"), ("from", "value"))
        return dict(zip(keys, (self.pick(*roles.split()), content), strict=True)) | more

    def ask(self):
        part = {"type": "text", self.pick("text", "value"): (text := self.text(False))}
        return self.turn("user human", self.pick(text, [part]))

    def answer(self, on=True):
        flag = {} if on else self.pick({"masked": True}, *({name: 0} for name in FLAGS.split()))
        text, style = self.text(on), self.pick(*range(7))
        if style == 1:
            flag[self.pick("reasoning_content", "thinking")] = self.text(on, "reasoning")
        elif style == 2:
            text = f"<think>\n{self.text(on, 'reasoning')}\n</think>\n\n{text}"
        elif style == 3:
            text = [{"type": "thinking", "thinking": self.text(on, "reasoning")}, text]
        elif style == 4:
            text = [{"type": "text", "text": self.text(False), "train": False}, text]
        elif style == 5:
            name = self.pick("function_calls", "refusal", "aside")
            flag[name] = self.text(on, f"turn.{name}")
        return self.turn("assistant gpt", text, **flag)

    def tool_use(self):
        arguments = self.packed({"port": self.text(True, "argument")})
        call = {"name": "tide", self.pick("arguments", "input", "parameters"): arguments}
        calling = self.pick(
            self.turn("assistant", None, tool_calls=[{"id": "call00001", "function": call}]),
            self.turn("assistant", [{"type": "tool_use"} | call]),
            self.turn("function_call tool_call", json.dumps(call)),
        )
        text = self.text(False)
        block = self.turn("user", [{"type": "tool_result", "content": text}])
        data = self.pick(text, {"type": "sailing", "at": text})
        return [calling, self.pick(self.turn("tool observation environment", data), block)]

    def messages(self):
        turns = [self.turn("system developer", self.text(False))] if self.pick(True, False) else []
        for _ in range(self.pick(0, 1, 2)):
            turns += [self.ask(), self.answer(self.pick(True, False))]
        turns.append(self.ask())
        columns = {}
        if self.pick(True, False):
            schema = {"type": "object", "properties": {"port": {"type": "string"}}}
            tool = {"name": "tide", "description": self.text(False, "tool"), "parameters": schema}
            columns[self.pick("tools", "functions", "tool_defs")] = self.packed([tool])
            turns += self.tool_use()
        if self.pick(True, False):
            return columns | {"messages": self.packed(turns), "response": self.text(True)}
        return columns | {"messages": self.packed([*turns, self.answer()])}

    def pairs(self):
        keys = self.pick(("human", "assistant"), ("input", "output"))
        pair = dict(zip(keys, (self.text(False), self.text(True)), strict=True))
        return {"conversation": [pair]}

    def prompt(self):
        if self.pick(True, False):
            return {self.pick("prompt", "input"): self.text(False), "output": self.text(True)}
        return {"prompt": self.packed([self.ask()]), "completion": self.packed([self.answer()])}

    def alpaca(self):
        sides = {"instruction": False, "input": False, "output": True}
        return {name: self.text(side) for name, side in sides.items()}

    def plain(self):
        return {"text": self.text(True)}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_byte_tokenizer(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("name", TEMPLATES.split())
def test_a_marker_is_on_its_side_or_reported(model, name):
    encoder = make_encoder(model, chat_template=TRL_TEMPLATES / f"{name}.jinja")

    @settings(derandomize=True, max_examples=80, deadline=None, database=None)
    @given(st.data())
    def check(data):
        row = Row(data.draw)
        encoded = encode_row(encoder, row.data)
        ids, mask = encoded.input_ids, encoded.loss_mask
        sides = {on: "\0".join(runs(encoder.tokenizer, ids, mask, on)) for on in (False, True)}
        noted = set(map(subject, encoded.notes))
        for marker, (is_trained, excuses) in row.markers.items():
            assert marker not in sides[not is_trained], (row.data, sides)
            count = sides[is_trained].count(marker)
            assert count == 1 or (not count and excuses & noted), (row.data, marker)

    check()
