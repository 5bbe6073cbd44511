"""The `hsdump` command: its parsers, its help and its exit status."""

import argparse
import importlib
import os
import pkgutil
import sys
import textwrap
from collections.abc import Sequence
from typing import Any, NoReturn

from hsdump.cli.table import COMMANDS, GROUPS, WHOLE_JOB, as_shell
from hsdump.common.errors import HsdumpError, OutageError
from hsdump.common.outages import is_outage
from hsdump.common.terminal import (
    escape_what_the_locale_lacks,
    log,
    open_closed_streams,
    without_keys,
)


class _Formatter(argparse.HelpFormatter):
    """Wraps each paragraph, but keeps one of several lines, such as an example, as it is."""

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        wrap = super()._fill_text
        return "\n\n".join(
            part if "\n" in part else wrap(part, width, indent) for part in text.split("\n\n")
        )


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
    description = f"{command.summary}\n\n{_examples('Example', [command.example])}"
    parser = _Parser(
        f"hsdump {name}", description=description, formatter_class=_Formatter, allow_abbrev=False
    )
    if command.config is None:
        module = importlib.import_module(f"hsdump.cli.{name}")
        module.configure(parser)
        parser.set_defaults(execute=module.execute)
        return parser

    from hsdump.cli import commands
    from hsdump.cli.flags import add_flags, read_flags

    config = pkgutil.resolve_name(f"hsdump.{command.config}")
    read_as = pkgutil.resolve_name(f"hsdump.{command.config_in_file or command.config}")
    add_flags(
        parser,
        config,
        aliases=command.aliases,
        positional=command.positional,
        unlisted=command.unlisted,
    )
    for switch, text in command.switches.items():
        parser.add_argument(switch, action="store_true", help=text)
    parser.epilog = command.remark or parser.epilog
    function = getattr(commands, name)
    parser.set_defaults(execute=lambda args: function(read_flags(args, read_as), args))
    return parser


def parse(argv: Sequence[str]) -> argparse.Namespace:
    name, *own = argv or [""]
    if name not in COMMANDS:
        overview = _overview()
        overview.parse_known_args(argv)  # prints the help, the version or an error, and exits
        overview.error("the command must come first")
    parser, passed_on = command_parser(name), []
    passed_on_field = parser.get_default("passed_on")
    if passed_on_field and "--" in own:
        own, passed_on = own[: own.index("--")], own[own.index("--") + 1 :]
    if COMMANDS[name].takes_other_flags:
        args, unknown = parser.parse_known_args(own)
    else:
        args, unknown = parser.parse_intermixed_args(own), []
    if unknown or passed_on:
        setattr(args, passed_on_field, unknown + passed_on)
    return args


def _overview() -> argparse.ArgumentParser:
    blocks = ["Train a drafter for speculative decoding, on a model's own hidden states."]
    for title, commands in GROUPS.items():
        lines = (f"  {name:<10}{command.summary}" for name, command in commands.items())
        blocks.append("\n".join([title, *lines]))
    blocks.append(_examples("A whole job", WHOLE_JOB))
    blocks.append("`hsdump COMMAND --help` lists a command's flags.")
    parser = _Parser(
        "hsdump", "hsdump COMMAND [flags]", "\n\n".join(blocks), formatter_class=_Formatter
    )
    parser.add_argument("--version", action="version", version=_version())
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    return parser


def _examples(title: str, examples: Sequence[str]) -> str:
    return f"{title}:\n" + textwrap.indent("\n".join(map(as_shell, examples)), "  ")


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
