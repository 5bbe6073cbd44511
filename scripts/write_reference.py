"""Write docs/reference.md from the commands' parsers and the public names: `make docs`."""

import argparse
import inspect
import re
from pathlib import Path

import hsdump
from hsdump.cli.main import COMMANDS, command_parser

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
INTRODUCTION = """# Reference

`make docs` generates this page from the code.

A flag is also a key of `--config FILE.yaml`, and with underscores an argument of the command's
config class in Python. A switch's second spelling undoes it. Results go to stdout, and progress
and logs to stderr. The exit status is 0 for success, 1 when rows failed or remain or a check found
a fault, and 2 for a wrong call, which includes settings that differ from the dump's.
"""


def flag_rows(group: argparse._ArgumentGroup) -> list[str]:
    rows = []
    for action in group._group_actions:
        names = ", ".join(action.option_strings) or action.dest
        takes_value = action.option_strings and action.nargs != 0
        value = f" {action.metavar or 'VALUE'}" if takes_value else ""
        cells = f"`{names}{value}`", (action.help or "").replace("%%", "%")
        if action.dest != "help":
            rows.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    return rows


def command_section(name: str, seen: dict[tuple[str, ...], str]) -> str:
    """A group that an earlier command has too is only pointed to."""
    parser = command_parser(name)
    usage = " ".join(parser.format_usage().split()[1:])
    blocks, shared = [f"## {name}", COMMANDS[name].summary, f"    {usage}"], {}
    for group in parser._action_groups:
        if not (rows := flag_rows(group)):
            continue
        if (first := seen.setdefault((group.title, *rows), name)) != name and len(rows) > 1:
            shared.setdefault(first, []).append(group.title)
        else:
            blocks.append("\n".join([f"| {group.title.capitalize()} | |", "| --- | --- |", *rows]))
    blocks += [
        f"As for [{first}](#{first}): {'; '.join(titles)}." for first, titles in shared.items()
    ]
    return "\n\n".join([*blocks, *filter(None, [parser.epilog])]) + "\n"


def python_section() -> str:
    rows = ["## Python", "", "Submodules are internal.", "", "| `hsdump.` | |", "| --- | --- |"]
    for name in sorted(hsdump.__all__, key=str.lower):
        value = getattr(hsdump, name)
        if inspect.isfunction(value):
            name += f"({', '.join(inspect.signature(value).parameters)})"
        summary = re.sub(r"\s+", " ", inspect.getdoc(value).split("\n\n")[0])
        rows.append(f"| `{name}` | {summary} |")
    return "\n".join(rows) + "\n"


def reference() -> str:
    seen = {}
    return "\n".join(
        [INTRODUCTION, *(command_section(n, seen) for n in COMMANDS), python_section()]
    )


if __name__ == "__main__":
    PAGE.write_text(reference())
