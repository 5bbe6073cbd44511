"""The template of a pasted `vllm serve` line is the dump's, or the line is refused."""

import pytest

import hsdump
from hsdump.cli.main import main
from support.masks import decode, make_encoder
from support.plans import TEMPLATE, Job, chat, save_model


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.jinja").write_text("{{ greeting }}{{ mark }}" + TEMPLATE)
    job = Job(save_model(tmp_path / "model"), tmp_path)
    job.write([chat("Yes.")])
    return job


def test_the_template_and_its_kwargs_are_used_and_remembered(job, monkeypatch):
    line = "vllm", "serve", job.model, "--tokenizer", job.model, "--chat_template=own.jinja"
    defaults = "--default-chat-template-kwargs", '{"greeting": "Ahoy", "mark": "?"}'
    assert main(job.argv("--chat-template-kwargs", '{"mark": "!"}', "--", *line, *defaults)) == 0
    monkeypatch.chdir(job.root)
    hsdump.plan(hsdump.RunConfig(output_dir=job.root))
    (conversation,) = job.conversations()
    assert decode(make_encoder(job.model).tokenizer, conversation.input_ids).startswith("Ahoy!<s>")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--", "--chat-template", "{{ messages }}"], "names no file"),
        (["--chat-template", "rows.jsonl", "--", "--chat-template", "own.jinja"], "give one"),
        (["--", "--tokenizer", "another/model"], "leave out vLLM's --tokenizer"),
    ],
)
def test_what_cannot_be_used_is_refused(job, capsys, words, message):
    assert main(job.argv(*words)) == 2 and message in capsys.readouterr().err
