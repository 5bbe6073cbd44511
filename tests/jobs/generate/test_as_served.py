"""What is asked of the server, and which of its replies are kept."""

import datetime
import json
from collections import Counter

import numpy as np
import pytest
from aiohttp import web
from safetensors.numpy import save_file

from hsdump.common.options import ModelOptions
from hsdump.jobs.generate.prompts import Prompter
from hsdump.prepare.chat.options import TemplateOptions
from support.generation import chat, read_lines
from support.masks import TRL_TEMPLATES, save_byte_tokenizer
from support.plans import TEMPLATE, save_model

SERVED = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "repetition_penalty": 1.05}
MARKERS = "<|im_start|>", "<|im_end|>", "<think>", "</think>"


class Scripted:
    """A model with Qwen3's template, whose reply to a prompt's text is `script(text)`."""

    def __init__(self, folder, stub, command):
        self.folder, self.command, self.bodies = save_model(folder), command, []
        self.use_template((TRL_TEMPLATES / "qwen3.jinja").read_text())
        self.script = lambda text: "<think>\nEasy.\n</think>\n\nFour.</s>"
        self.flags = "--base-url", stub.url
        stub.model, stub.before = str(folder), self._answer

    def use_template(self, source):
        save_byte_tokenizer(self.folder, markers=MARKERS, template=source)
        self.words = Prompter(ModelOptions(model=self.folder), TemplateOptions(), thinking=None)
        self.words.load()

    def lines(self, rows, *flags):
        self.bodies.clear()
        return self.command.lines("generate", rows, *self.flags, "--keep-order", *flags)

    def prompts(self):
        return [self.words.text_of(body["prompt"]) for body in self.bodies]

    async def _answer(self, body):
        self.bodies.append(body)
        ids, most = self.words.ids_of(self.script(self.prompts()[-1])), body["max_tokens"]
        choice = {"prompt_token_ids": body["prompt"], "token_ids": ids[:most]}
        finish = "length" if len(ids) > most else "stop"
        return web.json_response({"choices": [choice | {"finish_reason": finish}]})


@pytest.fixture
def model(tmp_path, stub, command):
    return Scripted(tmp_path / "scripted", stub, command)


def test_sampling_and_thinking_are_the_models_own_unless_a_flag_or_the_row_says(model):
    config = SERVED | {"do_sample": True, "max_new_tokens": 500}
    (model.folder / "generation_config.json").write_text(json.dumps(config))
    rows = [{"prompt": "Two and two?"}, {"prompt": "Three?", "temperature": 0.2, "max_tokens": 99}]
    for flags, changed in ((), {}), (("--thinking",), {}), (("--top-k", 5), {"top_k": 5}):
        first, second = model.lines(rows, *flags)
        wanted = SERVED | changed | {"max_tokens": 500}
        assert model.bodies[0].items() >= wanted.items()
        assert model.bodies[1].items() >= (wanted | {"temperature": 0.2, "max_tokens": 99}).items()
        assert model.prompts()[0].endswith("assistant\n")
    assert [line["sampling"]["temperature"] for line in (first, second)] == [0.6, 0.2]
    assert first["messages"][-1] == {
        "role": "assistant",
        "content": "Four.",
        "reasoning_content": "Easy.",
    }
    model.lines(rows, "--no-thinking")
    assert model.prompts()[0].endswith("</think>\n\n")


def test_without_a_generation_config_the_stop_tokens_are_those_of_the_config(model):
    end = model.words.ids_of("<|im_end|>")[0]
    config = json.loads((model.folder / "config.json").read_text())
    (model.folder / "config.json").write_text(json.dumps(config | {"eos_token_id": [end]}))
    forced = {"prompt": "Hi", "add_stop_char": [""], "fixed_content": ["Bye<|im_end|>lost"]}
    (line,) = model.lines([forced])
    assert line["input_ids"][-1] == end and line["finish_reasons"] == ["stop"]


def test_lists_are_dealt_to_the_rows_by_the_seed(model):
    model.use_template("{{ reasoning_effort }}" + TEMPLATE)
    rows = [{"id": at, "prompt": "Hi"} for at in range(120)]
    rows[0]["reasoning_effort"] = "own"
    flags = "--temperature", "0.6,1", "--reasoning-effort", "low,high"

    def dealt(*more):
        lines = model.lines(rows, *flags, *more)
        sent = zip(model.bodies, model.prompts(), strict=True)
        found = [
            (line["sampling"]["temperature"], line["sampling"]["reasoning_effort"])
            for line in lines
        ]
        assert Counter((b["temperature"], text.partition("<s>")[0]) for b, text in sent) == Counter(
            found
        )
        return found

    first = dealt()
    assert first[0][1] == "own" and len(Counter(first[1:])) == 4
    assert min(Counter(first[1:]).values()) > 15
    assert dealt("--limit", 30) == first[:30] != dealt("--limit", 30, "--seed", 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--temperature", 2.5), "less than or equal to 2"),
        (("--temperature", "0,1", "--n", 2), "samples are the same"),
        (("--reasoning-effort", "high"), "reads no --reasoning-effort"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_once(model, command, capsys, flags, message):
    assert command.status("generate", [{"prompt": "Hi"}], *model.flags, *flags) == 2
    assert message in capsys.readouterr().err and not model.bodies


def test_a_loop_is_left_out_and_a_cut_reply_ends_its_conversation(model, command, capsys):
    long = " ".join(map(str, range(200)))

    def script(text):
        last = text.rpartition("user\n")[2]
        return "and so on, " * 99 if "Count" in last else long if "Poem" in last else "Yes.</s>"

    model.script, flags = script, ("--max-tokens", 300, "--no-thinking")
    rows = [
        {"id": "loops", "prompt": "Count."},
        {"id": "later", "messages": chat("Hi.", "Old.", "Count.", "Old.", "More.")},
        {"id": "cut", "messages": chat("Poem.", "Old.", "Shorter.")},
    ]
    later, cut = model.lines(rows, *flags)
    assert (later["id"], later["dropped_turns"], later["finished"]) == ("later", 2, True)
    assert (cut["finish_reasons"], cut["dropped_turns"], len(cut["messages"])) == (["length"], 1, 2)
    out, err = capsys.readouterr()
    summary = json.loads(out)
    assert (summary["done"], summary["skipped"], len(model.bodies)) == (2, 1, 4)
    assert (summary["counts"]["looping"], summary["counts"]["cut"]) == (2, 1)
    assert "Cut at their limit: 1. Left out, as they loop: 2" in err
    assert [error["reason"][:5] for error in read_lines(command.errors)] == ["loop:"]
    assert command.status("generate", None, *model.flags, *flags) == 0 and len(model.bodies) == 4
    assert len(model.lines(rows, *flags, "--dismiss", "loop")) == 4


def test_no_turn_follows_a_chain_that_never_closed(model):
    model.script = lambda text: "<think>\nIt may be</s>"
    (line,) = model.lines([{"messages": chat("Why?", "Old.", "And?")}])
    assert (line["closed"], line["dropped_turns"], len(model.bodies)) == ([False], 1, 1)


def test_a_resume_refuses_other_weights_but_not_their_new_place(model, command, stub, capsys):
    def save_weights(value):
        save_file({"w": np.full(4, value, "f4")}, model.folder / "model.safetensors")

    save_weights(0)
    model.lines([{"prompt": "Hi"}])
    rows = [{"prompt": "Hi"}, {"prompt": "Ho"}]
    save_weights(1)
    assert command.status("generate", rows, *model.flags) == 2
    assert "weights changed" in capsys.readouterr().err
    save_weights(0)
    stub.model = str(model.folder.rename(model.folder.with_name("moved")))
    assert command.status("generate", rows, *model.flags) == 0


def test_a_resume_refuses_other_stop_tokens(model, command, capsys):
    model.lines([{"prompt": "Hi"}])
    (model.folder / "generation_config.json").write_text('{"eos_token_id": [7, 8]}')
    assert command.status("generate", [{"prompt": "Hi"}, {"prompt": "Ho"}], *model.flags) == 2
    assert "stop tokens changed" in capsys.readouterr().err


def test_a_resume_keeps_the_templates_date_and_refuses_another(model, command, capsys):
    model.use_template("{{ strftime_now('%Y-%m-%d') }}" + TEMPLATE)
    rows = [{"prompt": "Hi"}, {"prompt": "Ho"}]
    model.lines(rows[:1], "--template-date", "2001-02-03")
    today = str(datetime.date.today())
    assert command.status("generate", rows, *model.flags, "--template-date", today) == 2
    assert "template date changed" in capsys.readouterr().err
    assert command.status("generate", rows, *model.flags) == 0
    assert [text[:10] for text in model.prompts()] == ["2001-02-03"] * 2


def test_a_row_that_would_be_asked_without_its_context_is_left_out(model, command):
    rows = [{"prompt": "Hi", "context": "Tides"}, {"prompt": "Ho", "skip": True}, {"prompt": "Ha"}]
    rows += [{"prompt": "Hu", "solution": "An old answer"}, {"prompt": "He", "temperature": 25}]
    lines = model.lines(rows)
    assert [line["index"] for line in lines] == [2, 3]
    reasons = [error["reason"].partition(":")[0] for error in read_lines(command.errors)]
    assert reasons == ["unused_context", "marked_untrained", "bad_sampling"]
    assert command.status("generate", None, *model.flags, "--dismiss", "context") == 0
    assert [line["index"] for line in read_lines(command.output)] == [2, 3, 0]
    again = model.lines(lines)  # its own output is an input like any other
    assert [line["hsdump"] for line in again] == [line["hsdump"] for line in lines]
