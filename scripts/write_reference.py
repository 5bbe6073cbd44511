"""Write docs/reference.md from the commands' parsers and the public names: `make docs`."""

import argparse
import inspect
import re
from pathlib import Path

import hsdump
from hsdump.cli.main import command_parser
from hsdump.cli.table import COMMANDS, GROUPS, as_shell

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
INTRODUCTION = """# Reference

This page lists every command, flag and Python name. `make docs` generates it from the code.

A flag can also be a key in [a `--config` file](settings.md#settings-in-a-file). With underscores,
it is an argument of the command's config class in Python. If a switch has two spellings, the second
undoes the first. Results go to stdout, and progress and logs go to stderr.

| Exit status | Meaning |
| --- | --- |
| 0 | Success. |
| 1 | Rows failed or remain, or a check found a fault. |
| 2 | The call is wrong, or its settings differ from the dump's. |
"""
FIRST = "run"  # its flags are listed in full, and other commands point to them


def contents() -> str:
    rows = ["| Step | Commands |", "| --- | --- |"]
    for title, commands in GROUPS.items():
        rows.append(f"| {title} | {', '.join(f'[{name}](#{name})' for name in commands)} |")
    return "\n".join(rows) + "\n"


def flag_rows(group: argparse._ArgumentGroup) -> list[str]:
    rows = []
    for action in group._group_actions:
        names = ", ".join(action.option_strings) or action.dest
        takes_value = action.option_strings and action.nargs != 0
        value = f" {action.metavar or 'VALUE'}" if takes_value else ""
        cells = f"`{names}{value}`", (action.help or "").replace("%%", "%")
        if action.dest != "help" and action.help != argparse.SUPPRESS:
            rows.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    return rows


def command_section(name: str, seen: dict[tuple[str, ...], str]) -> str:
    """A group that an earlier command has too is only pointed to."""
    parser = command_parser(name)
    usage = " ".join(parser.format_usage().split()[1:])
    example = f"```sh\n{as_shell(COMMANDS[name].example)}\n```"
    blocks, shared = [f"## {name}", COMMANDS[name].summary, example, f"Usage: `{usage}`"], {}
    for group in parser._action_groups:
        if not (rows := flag_rows(group)):
            continue
        if (first := seen.setdefault((group.title, *rows), name)) != name and len(rows) > 1:
            shared.setdefault(first, []).append(group.title)
        else:
            blocks.append("\n".join([f"| {group.title.capitalize()} | |", "| --- | --- |", *rows]))
    blocks += [
        f"It also has these groups of [{first}](#{first})'s flags: {'; '.join(titles)}."
        for first, titles in shared.items()
    ]
    return "\n\n".join([*blocks, *filter(None, [parser.epilog])]) + "\n"


def python_section() -> str:
    rows = [
        "## Python",
        "",
        "Import these names from `hsdump` itself. Its submodules are internal.",
        "",
        "| `hsdump.` | |",
        "| --- | --- |",
    ]
    for name in sorted(hsdump.__all__, key=str.lower):
        value = getattr(hsdump, name)
        if inspect.isfunction(value):
            name += f"({', '.join(inspect.signature(value).parameters)})"
        summary = re.sub(r"\s+", " ", inspect.getdoc(value).split("\n\n")[0])
        rows.append(f"| `{name}` | {summary} |")
    return "\n".join(rows) + "\n"


def reference() -> str:
    seen = {}
    sections = {name: command_section(name, seen) for name in dict.fromkeys([FIRST, *COMMANDS])}
    return "\n".join([INTRODUCTION, contents(), *map(sections.get, COMMANDS), python_section()])


if __name__ == "__main__":
    PAGE.write_text(reference())
