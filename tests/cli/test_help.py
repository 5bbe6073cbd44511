"""The help follows the job, and offers only flags that the command takes and reads."""

import argparse
import ast
import functools
import importlib.util
import itertools
import pkgutil
import re
from pathlib import Path
from unittest import mock

import pytest

import hsdump
from hsdump.cli.flags import read_flags
from hsdump.cli.main import command_parser, main, parse
from hsdump.cli.table import COMMANDS, as_shell
from hsdump.common.errors import UsageError
from hsdump.jobs.generate.options import RegenerateOptions
from support.manual import commands_in

CONFIGURED = [name for name, command in COMMANDS.items() if command.config]
VALUES = {"N": "2", "X": "0.5", "PATH": ".", "JSON": '{"a": 1}', "VALUE": "2"}
OWN_VALUES = {
    "--base-url": "http://127.0.0.1:1/v1",
    "--deadline": "1h",
    "--host-buffer": "2MiB",
    "--lora": "a=b",
    "--regenerate-args": "--seed 1",
    "--sbatch-option": "exclusive",
    "--shard-id-begin": "0",
    "--template-date": "2030-01-31",
}
# The flags that count only beside another, and that other.
COMPANIONS = "--regenerate", "--sample 2", "--launcher ray", "--thinking", "--images", "--speed"
COMPANIONS += "--input-file a", "--temperature 1"
# The modules that do each command's work.
WORKERS = {
    "plan": ["prepare.plan.planner", "prepare.plan.losses"],
    "generate": ["jobs.generate.generate"],
    "run": ["jobs.api"],
    "submit": ["jobs.launchers.slurm", "jobs.launchers.slurm_task"],
    "select": ["dataset.select.select"],
    "train": ["training.train"],
    "score": ["jobs.score.score"],
    "feed": ["jobs.feed.feed"],
    "export": ["training.export.export"],
    "vocab": ["training.vocab"],
    "serve": ["engines.vllm.serving"],
    "send": ["jobs.send.send"],
    "batch": ["jobs.generate.batch"],
    "readout": ["jobs.generate.readout"],
}


def config_class(name):
    return pkgutil.resolve_name(f"hsdump.{COMMANDS[name].config}")


def offered(name):
    """The flags in the command's help that set a field of its config."""
    return [
        action
        for action in command_parser(name)._actions
        if action.option_strings
        and action.help != argparse.SUPPRESS
        and action.dest in config_class(name).model_fields
    ]


def help_of(capsys, *words):
    with pytest.raises(SystemExit) as stop:
        main([*words, "--help"])
    assert stop.value.code == 0
    return capsys.readouterr().out


def test_the_commands_are_listed_in_the_order_of_the_job(capsys):
    text = help_of(capsys)
    listed = re.findall(r"^  (\w+)  ", text, re.M)
    assert sorted(listed) == sorted(COMMANDS)
    job = ["plan", "generate", "run", "verify", "train", "score"]
    assert [name for name in listed if name in job] == job
    assert [words[0] for words in commands_in(text)] == job[2:]
    assert max(map(len, text.splitlines())) <= 80


@pytest.mark.parametrize("words", [[], ["dump"], ["--json", "status"]])
def test_a_missing_command_is_a_wrong_call(words):
    with pytest.raises(SystemExit) as stop:
        main(words)
    assert stop.value.code == 2


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_shows_an_example_of_itself(capsys, name):
    (words,) = commands_in(help_of(capsys, name))
    assert words[0] == name and parse(words)


def refusal(name, words):
    """Why the command stops before its work begins, if it does."""
    try:
        config = read_flags(parse(words), config_class(name))
        if name == "submit":  # it has checks of its own, since `run` takes its config file
            with mock.patch("hsdump.jobs.launchers.slurm.submit_job"):
                hsdump.submit(config)
    except UsageError as error:
        return str(error)
    except SystemExit:
        return "it has no such flag"
    return None


def refused_flags(name, actions):
    """The flags that are refused alone, and beside each companion too."""
    (example,) = commands_in(as_shell(COMMANDS[name].example))
    own = itertools.takewhile(lambda word: word != "--", example)
    base = [word for word in own if word not in ("--speed", "--regenerate")]
    refused = {}
    for action in actions:
        flag = action.option_strings[0 if action.nargs == 0 else -1]
        choices = action.metavar.split("|")[-1] if action.metavar else None
        value = [] if action.nargs == 0 else [OWN_VALUES.get(flag) or VALUES.get(choices, choices)]
        lines = ([*base, flag, *value, *other.split()] for other in ("", *COMPANIONS))
        if all(refusal(name, words) for words in lines):
            refused[flag] = refusal(name, [*base, flag, *value])
    return refused


@pytest.mark.parametrize("name", CONFIGURED)
def test_no_offered_flag_is_refused(name):
    assert refused_flags(name, offered(name)) == {}


@functools.cache
def contents(module):
    """The modules of hsdump that this one imports, and the attributes and strings that it uses."""
    imports, names = set(), set()
    for node in ast.walk(ast.parse(Path(importlib.util.find_spec(module).origin).read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("hsdump."):
            imports.add(node.module)
            for folder in importlib.util.find_spec(node.module).submodule_search_locations or ():
                found = (a.name for a in node.names if Path(folder, f"{a.name}.py").exists())
                imports.update(f"{node.module}.{name}" for name in found)
        elif isinstance(node, ast.Attribute):
            names.add(node.attr)
        elif isinstance(node, ast.Constant):
            names.add(node.value)
    return imports, names


def names_read_by(workers):
    modules = [f"hsdump.{name}" for name in workers]
    for module in modules:
        modules += contents(module)[0].difference(modules)
    return {name for module in modules for name in contents(module)[1]}


@pytest.mark.parametrize("name", CONFIGURED)
def test_the_code_of_a_command_reads_every_offered_flag(name):
    read = names_read_by(WORKERS[name])
    if name == "plan":  # with --regenerate, it plans the prompts as `generate` would
        read |= RegenerateOptions.model_fields.keys()
    assert {action.dest for action in offered(name)} - read == set()


def test_both_checks_find_the_flags_that_are_not_offered():
    hidden = [a for a in command_parser("submit")._actions if a.help == argparse.SUPPRESS]
    assert refused_flags("submit", hidden).keys() >= {"--base-url", "--launcher"}
    assert not {"grace", "num_engines", "metrics_port"} & names_read_by(WORKERS["plan"])
