"""The `hsdump` command. A subcommand is a module with `configure(parser)` and `execute(args)`."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from hsdump.common.errors import HsdumpError
from hsdump.common.terminal import log, open_closed_streams, without_keys

COMMANDS = {
    "run": "Dump hidden states. The same line again resumes.",
    "plan": "Tokenize and plan only: no GPU, no weights.",
    "status": "Show a dump's progress.",
    "show": "Show a conversation with its trained tokens in colour.",
    "info": "Show what a dump is, and the trainer's flags for it.",
    "verify": "Check a dump's files, and its states against Transformers.",
    "train": "Run a trainer on a dump itself, with its layers, norm, mask and model filled in.",
    "feed": "Serve states over HTTP, from live engines or from a dump.",
    "select": "Make a view: a subset, a merge or a holdout of dumps. No state is copied.",
    "export": "Rewrite a dump for a trainer.",
    "vocab": "Write a trainer's draft-vocabulary files.",
    "serve": "Start `vllm serve` with the plugin set up.",
    "submit": "Run the dump as a Slurm job array.",
    "send": "Dump as ModelOpt's send_conversation_vllm.py does.",
    "generate": "Rewrite the assistant turns with the target model.",
    "batch": "Run an OpenAI or Dynamo batch file.",
    "readout": "Read the log-probabilities of multiple-choice options.",
}


class _Parser(argparse.ArgumentParser):
    words: Sequence[str] = ()

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self.words = args or ()
        return super().parse_known_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        super().error(without_keys(message, self.words))


def command_parser(name: str) -> argparse.ArgumentParser:
    """Imports only this command, so that --help answers at once."""
    module = importlib.import_module(f"hsdump.cli.{name}")
    parser = _Parser(f"hsdump {name}", description=COMMANDS[name], allow_abbrev=False)
    module.configure(parser)
    passes_unknown = getattr(module, "PASSES_UNKNOWN_FLAGS", False)
    parser.set_defaults(execute=module.execute, passes_unknown=passes_unknown)
    return parser


def parse(argv: Sequence[str]) -> argparse.Namespace:
    name, *own = argv or [""]
    if name not in COMMANDS:
        overview = _overview()
        overview.parse_args(argv)  # prints the help, the version or an error, and exits
        overview.error("the command must come first")
    parser, passed_on = command_parser(name), []
    if (rest := parser.get_default("passed_on")) and "--" in own:
        own, passed_on = own[: own.index("--")], own[own.index("--") + 1 :]
    if parser.get_default("passes_unknown"):
        args, unknown = parser.parse_known_args(own)
    else:
        args, unknown = parser.parse_args(own), []
    if unknown or passed_on:
        setattr(args, rest, unknown + passed_on)
    return args


def _overview() -> argparse.ArgumentParser:
    parser = _Parser(prog="hsdump", description="Dump a model's hidden states to train drafters.")
    parser.add_argument("--version", action="version", version=_version())
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser


def _version() -> str:
    from importlib import metadata

    try:
        return metadata.version("hsdump")
    except metadata.PackageNotFoundError:
        return "not installed"


def main(argv: Sequence[str] | None = None) -> int:
    open_closed_streams()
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
        log(f"error: {error}. Mend that and run the same command again.")
        return 1
    except KeyboardInterrupt:
        log("Interrupted. The same command carries on from here.")
        return 1
