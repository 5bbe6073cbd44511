"""The `hsdump` command: the table of its subcommands, their parsers, and the exit status."""

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from hsdump.common.errors import HsdumpError, OutageError
from hsdump.common.outages import is_outage
from hsdump.common.terminal import (
    escape_what_the_locale_lacks,
    log,
    open_closed_streams,
    without_keys,
)


@dataclass(frozen=True)
class Command:
    """A subcommand. It names its code as text, so that only the one that is called is imported.

    With a `config`, its flags are that class's fields, and it runs the function of its own name in
    commands.py. Without one, a module of its name has `configure(parser)` and `execute(args)`.
    """

    summary: str
    config: str | None = None  # "module:Class", under hsdump
    config_in_file: str | None = None  # a wider class, if --config may hold its settings too
    positional: str = ""
    aliases: Mapping[str, str] = field(default_factory=dict)
    switches: Mapping[str, str] = field(default_factory=dict)  # with their help; not in the config
    other_flags: str | None = None  # says where unknown flags go; without it they are an error


_RUN, _SUBMIT = "jobs.config:RunConfig", "jobs.config:SubmitConfig"
_FILES = {"input_file": "-i", "output_file": "-o"}
COMMANDS = {
    "run": Command("Dump hidden states. The same line again resumes.", _RUN, _SUBMIT),
    "plan": Command(
        "Tokenize and plan only: no GPU, no weights.",
        _RUN,
        _SUBMIT,
        switches={"--json": "Print the report as one object."},
    ),
    "status": Command("Show a dump's progress."),
    "show": Command("Show a conversation with its trained tokens in colour."),
    "info": Command("Show what a dump is, and the trainer's flags for it."),
    "verify": Command("Check a dump's files, and its states against Transformers."),
    "train": Command(
        "Run a trainer on a dump itself, with its layers, norm, mask and model filled in.",
        "training.options:TrainConfig",
        positional="trainer dump",
    ),
    "score": Command(
        "Serve a drafter in vLLM, measure it, and prove that it serves as it was trained.",
        "jobs.score.options:ScoreConfig",
        positional="drafter dump",
        aliases={"input_file": "-i"},
        switches={"--json": "Print the score as one object."},
    ),
    "feed": Command(
        "Serve states over HTTP, from live engines or from a dump.",
        "jobs.feed.options:FeedConfig",
        positional="dump",
    ),
    "select": Command(
        "Make a view: a subset, a merge or a holdout of dumps. No state is copied.",
        "dataset.select.options:SelectConfig",
        positional="dumps",
    ),
    "export": Command(
        "Rewrite a dump for a trainer.", "training.export.options:ExportConfig", positional="dump"
    ),
    "vocab": Command(
        "Write a trainer's draft-vocabulary files.",
        "training.export.options:VocabConfig",
        positional="dump",
    ),
    "serve": Command(
        "Start `vllm serve` with the plugin set up.",
        "engines.vllm.serving:ServeConfig",
        positional="model",
        other_flags="Give the model first. Flags not listed here, and all after --, go to vLLM.",
    ),
    "submit": Command(
        "Run the dump as a Slurm job array.",
        _SUBMIT,
        switches={"--dry-run": "Plan and print the script, but submit nothing."},
    ),
    "send": Command(
        "Dump as ModelOpt's send_conversation_vllm.py does.",
        "jobs.send.options:SendConfig",
        aliases={"model_card": "--model_card"},
    ),
    "generate": Command(
        "Rewrite the assistant turns with the target model.",
        "jobs.generate.config:GenerateConfig",
        aliases=_FILES,
    ),
    "batch": Command(
        "Run an OpenAI or Dynamo batch file.",
        "jobs.generate.config:BatchConfig",
        aliases=_FILES | {"host": "--url"},
        other_flags="Any other flag goes to the vLLM server that --model starts.",
    ),
    "readout": Command(
        "Read the log-probabilities of multiple-choice options.",
        "jobs.generate.config:ReadoutConfig",
        aliases=_FILES,
    ),
}


class _Parser(argparse.ArgumentParser):
    """A parser whose errors never repeat an API key from the command line."""

    words: Sequence[str] = ()

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self.words = args or ()
        return super().parse_known_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        super().error(without_keys(message, self.words))


def command_parser(name: str) -> argparse.ArgumentParser:
    command = COMMANDS[name]
    parser = _Parser(f"hsdump {name}", description=command.summary, allow_abbrev=False)
    if command.config is None:
        module = importlib.import_module(f"hsdump.cli.{name}")
        module.configure(parser)
        parser.set_defaults(execute=module.execute)
        return parser

    from hsdump.cli import commands
    from hsdump.cli.flags import add_flags, read_flags

    config = pkgutil.resolve_name(f"hsdump.{command.config}")
    read_as = pkgutil.resolve_name(f"hsdump.{command.config_in_file or command.config}")
    add_flags(parser, config, aliases=command.aliases, positional=command.positional)
    for switch, text in command.switches.items():
        parser.add_argument(switch, action="store_true", help=text)
    parser.epilog = command.other_flags or parser.epilog
    function = getattr(commands, name)
    parser.set_defaults(execute=lambda args: function(read_flags(args, read_as), args))
    return parser


def parse(argv: Sequence[str]) -> argparse.Namespace:
    name, *own = argv or [""]
    if name not in COMMANDS:
        overview = _overview()
        overview.parse_args(argv)  # prints the help, the version or an error, and exits
        overview.error("the command must come first")
    parser, passed_on = command_parser(name), []
    passed_on_field = parser.get_default("passed_on")
    if passed_on_field and "--" in own:
        own, passed_on = own[: own.index("--")], own[own.index("--") + 1 :]
    if COMMANDS[name].other_flags:
        args, unknown = parser.parse_known_args(own)
    else:
        args, unknown = parser.parse_args(own), []
    if unknown or passed_on:
        setattr(args, passed_on_field, unknown + passed_on)
    return args


def _overview() -> argparse.ArgumentParser:
    parser = _Parser(prog="hsdump", description="Dump a model's hidden states to train drafters.")
    parser.add_argument("--version", action="version", version=_version())
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        commands.add_parser(name, help=command.summary)
    return parser


def _version() -> str:
    from importlib import metadata

    try:
        return metadata.version("hsdump")
    except metadata.PackageNotFoundError:
        return "not installed"


def main(argv: Sequence[str] | None = None) -> int:
    open_closed_streams()
    escape_what_the_locale_lacks()
    try:
        args = parse(sys.argv[1:] if argv is None else argv)
        status = int(args.execute(args))
        sys.stdout.flush()
        return status
    except HsdumpError as error:
        log(f"error: {error}")
        return error.exit_status
    except BrokenPipeError:  # as under `| head`; the flush at exit must not fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        remedy = (
            OutageError.remedy if is_outage(error) else "Mend that and run the same command again"
        )
        log(f"error: {error}. {remedy}.")
        return 1
    except KeyboardInterrupt:
        log("Interrupted. The same command carries on from here.")
        return 1
