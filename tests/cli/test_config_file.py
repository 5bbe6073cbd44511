import os
import re

import pytest

from hsdump.cli.config_file import read_config_file
from hsdump.cli.flags import read_flags
from hsdump.cli.main import parse
from hsdump.common.errors import UsageError
from hsdump.common.options import ModelOptions
from hsdump.jobs.config import RunConfig
from hsdump.prepare.chat.options import TokenOptions
from hsdump.prepare.rows.options import InputOptions


class Settings(ModelOptions, InputOptions, TokenOptions):
    vllm_args: list[str] = []


CLEAN = """\
model: m
revision: 1.10
input_file:
  - données.jsonl
  - 2024
dataset_config: no
max_seq_len: 512
trust_remote_code: yes
template_date: 2024-02-09
chat_template:
chat_template_kwargs:
  enable_thinking: false
  day: 2024-02-09
"""


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "job.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_config_file(path, Settings.model_fields)

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("max_seq_len", "--Max-Seq-Len"),
        "---\n# A job.\n" + CLEAN + "...\n",
    ],
)
def test_values_mean_what_was_typed(read, content):
    assert Settings(**read(content)) == Settings(
        model="m",
        revision="1.10",
        input_file=["données.jsonl", "2024"],
        dataset_config="no",
        max_seq_len=512,
        trust_remote_code=True,
        template_date="2024-02-09",
        chat_template_kwargs='{"enable_thinking": false, "day": "2024-02-09"}',
    )


def test_a_home_folder_in_a_path(read):
    values = read("input_file: [~/a.jsonl]\nid_column: ~/b")
    assert values == {"input_file": [os.path.expanduser("~/a.jsonl")], "id_column": "~/b"}


@pytest.mark.parametrize(
    "text",
    [
        """ >\n  --seed 010 --enforce-eager\n  --hf-overrides '{"a": 1}'""",
        """ [--seed, 010, --enforce-eager, --hf-overrides, '{"a": 1}']""",
        "\n- --seed\n- 010\n- --enforce-eager\n- --hf-overrides\n- {a: 1}",
        "\n  seed: 010\n  enforce_eager: true\n  hf-overrides: {a: 1}",
    ],
)
def test_vllm_args_are_a_list_of_strings(read, text):
    expected = ["--seed", "010", "--enforce-eager", "--hf-overrides", '{"a": 1}']
    assert read("vllm_args:" + text) == {"vllm_args": expected}


def test_nothing_set(read):
    assert read("# empty\n") == {}
    assert read("vllm_args:\nmodel: null") == {"vllm_args": []}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("max_seq_len: 1\nmodel: m\nmax-seq-len: 2", "set on lines 1 and 3"),
        ("chat_template_kwargs: {a: 1, a: 2}", "'a' is set on lines 1 and 1"),
        ("max_seq_length: 1", "did you mean 'max_seq_len'"),
        ("- model", "name: value"),
        ("model: m\ninput_file:\n\t- a", r"character '\\t' .* \(line 3,"),
        ("model: m\nchat_template_kwargs:\n\xa0\xa0revision: 1", "line 3 has a no-break space"),
        ("model: \xa0m", "line 1 has a no-break space"),
        ("vllm_args: --a --seed\xa01", "line 1 has a no-break space"),
        ("vllm_args:\n- --seed 1", "line 2 has a flag and its value in one item"),
        ("vllm_args:\n- --seed: 1", "line 2 has a flag and its value in one item"),
        ("model: [", "line 1"),
        ("model: a\n---\nmodel: b", "single document"),
        ("vllm_args: --name 'open", "closing quotation"),
        ("input_file: &a [*a]", "alias"),
        ("chat_template_kwargs: {a: !!python/name:os.getcwd ''}", "constructor for the tag"),
        pytest.param("model: " + "[" * 5000, "nested too deep", id="deep"),
        pytest.param("#" * 2**21, "over 1 MiB", id="large"),
        (b"model: caf\xe9", "save it as UTF-8"),
    ],
)
def test_refusals_name_the_file_and_the_cause(read, content, message):
    with pytest.raises(UsageError, match=message) as caught:
        read(content)
    assert "job.yaml" in str(caught.value)


@pytest.mark.parametrize(
    ("key", "undo"),
    [
        ("strict", "--no-strict"),
        ("no_final_state", "--final-state"),
        ("trust_remote_code", "--no-trust-remote-code"),
    ],
)
def test_a_flag_turns_off_a_switch_of_the_file(tmp_path, key, undo):
    (path := tmp_path / "job.yaml").write_text(
        f"{{model: m, input_file: f, output_dir: d, {key}: yes}}"
    )
    on, off = (parse(["run", "--config", str(path), *more]) for more in ([], [undo]))
    assert [getattr(read_flags(args, RunConfig), key) for args in (on, off)] == [True, False]


def test_help_begins_with_what_a_first_run_needs(capsys):
    with pytest.raises(SystemExit):
        parse(["run", "--help"])
    _, _, _, _, first, *groups, _ = capsys.readouterr().out.split("\n\n")
    flags = [re.findall(r"^  (--[\w-]+)", group, re.M) for group in (first, *groups)]
    assert flags[0] == [
        "--model",
        "--input-file",
        "--output-dir",
        "--regenerate",
        "--layers",
        "--dtype",
        "--window",
        "--limit",
        "--config",
    ]
    assert sum(map(len, flags)) == len(RunConfig.model_fields) and max(map(len, flags)) < 20


@pytest.mark.parametrize("text", ["--epochs 3 --run-name 'a b'", "[--epochs, 3, --run-name, a b]"])
def test_a_trainers_words_are_a_line_or_a_list(tmp_path, text):
    (path := tmp_path / "train.yaml").write_text(f"trainer_args: {text}")
    words = ["--epochs", "3", "--run-name", "a b"]
    assert read_config_file(path, ["trainer_args"]) == {"trainer_args": words}
