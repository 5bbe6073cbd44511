"""What a release offers, and its dumps in every format and dtype. Only public names are used."""

import argparse
import dataclasses
import inspect
import json
import re
import sys
import typing
from pathlib import Path
from unittest import mock

import safetensors

_PLAIN = "bf16", "fp16", "fp32"
_DTYPES = {"shards": (*_PLAIN, "fp8", "int4"), "speculators": (*_PLAIN, "fp8")}
_FORMATS = "shards", "speculators", "modelopt", "specforge", "specforge-dflash", "eagle"
CASES = [f"{format}.{dtype}" for format in _FORMATS for dtype in _DTYPES.get(format, _PLAIN)]


def dump_case(work, root, case, half=False):
    """Dump work/rows.jsonl with work/model, in two or three units; with `half`, the first only."""
    import hsdump

    format, dtype = case.split(".")
    layers = "final" if format == "eagle" else "eagle3"
    row_bytes = (1 if format == "eagle" else 4) * {"fp8": 12, "fp32": 32, "int4": 38}.get(dtype, 16)
    config = hsdump.RunConfig(
        **{"model": work / "model", "input_file": work / "rows.jsonl", "output_dir": root},
        **{"format": format, "dtype": dtype, "layers": layers, "engine": "transformers"},
        **({"num_shards": 9, "shard_id_step": 9} if half else {}),
        shard_size=row_bytes * (18 if format == "shards" else 27),
    )
    return hsdump.run(config)


def state_bytes(root):
    paths = [
        p for folder in ("shards", "data", "hidden_states") for p in (root / folder).rglob("*")
    ]
    return {str(path.relative_to(root)): path.read_bytes() for path in paths if path.is_file()}


def unstamped(data):
    """A file of states without its stamp, which 0.1 did not write."""
    if data.startswith(b"PK"):
        return re.sub(rb"\x28\0hsdump:[0-9a-f-]{33}\Z", b"\0\0", data)
    end = 8 + int.from_bytes(data[:8], "little")
    header = re.sub(rb', ?\\"stamp\\": ?\\"[^"]*"', b"", data[8:end])
    return header.rstrip() + data[end:]


def format_version(root):
    return json.loads((root / "dump.json").read_text())["format_version"]


def version_1_tensors(data):
    """The type, shape and bytes of each tensor of a shard that version 1 has too."""
    tensors = dict(safetensors.deserialize(data))
    return {n: t for n, t in tensors.items() if n != "segment_offsets" and not n.endswith("_crc32")}


def public_surface():
    """A line for each command, flag, choice, name, parameter, attribute and default."""
    import hsdump
    from hsdump.cli.main import COMMANDS

    lines = {line for command in COMMANDS for line in _command_lines(command)}
    for name in hsdump.__all__:
        lines.update(_api_lines(name, getattr(hsdump, name)))
    return sorted(lines)


def _command_lines(command):
    from hsdump.cli.main import parse

    with mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as shown:
        try:
            parse([command, "--help"])
        except SystemExit:
            (parser,) = shown.call_args.args
    for action in parser._actions:
        value = "" if action.nargs == 0 else " VALUE"
        choices = action.metavar.split("|") if "|" in (action.metavar or "") else []
        for flag in action.option_strings:
            yield f"hsdump {command} {flag}{value}"
            yield from (f"hsdump {command} {flag} {choice}" for choice in choices)


def _api_lines(name, value):
    yield name
    if inspect.isclass(value):
        yield from _class_lines(name, value)
        return
    yield from _parameter_lines(name, value)
    result = typing.get_type_hints(value).get("return")
    if inspect.isclass(result) and result.__module__.startswith("hsdump"):
        yield from _class_lines(f"{name}()", result)


def _parameter_lines(name, function):
    for at, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = f"{at}: " if parameter.kind < parameter.KEYWORD_ONLY else ""
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{name}({place}{parameter.name}{default})"


def _class_lines(name, kind):
    if issubclass(kind, Exception):
        yield f"{name}.exit_status = {kind.exit_status}"
        return
    if hasattr(kind, "model_fields"):
        for setting, field in kind.model_fields.items():
            default = "" if field.is_required() else f" = {json.dumps(field.default, default=str)}"
            yield f"{name}.{setting}{default}"
    elif dataclasses.is_dataclass(kind):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind))
    if hasattr(kind, "model_fields"):
        return  # the docs show a config's settings, and none of its methods
    if name in ("LengthBucketSampler", "PadCollator"):  # users construct no other class
        yield from _parameter_lines(name, kind)
    for owner in kind.__mro__:
        if owner.__module__.startswith("hsdump"):
            members = {n: m for n, m in vars(owner).items() if not n.startswith(("_", "model_"))}
            for member, found in members.items():
                if isinstance(found, property) or inspect.isfunction(found):
                    yield f"{name}.{member}"


def documented(lines, docs):
    """Leave out each attribute of a result or a dataset that the docs do not show as code."""
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", docs, re.S))
    shown = set(re.findall(r"(?<![\w-])\w+", code))
    for line in lines:
        attribute = re.fullmatch(r"\w+(?<!Config)(?:\(\))?\.(\w+)", line)
        if not attribute or attribute[1] in shown:
            yield line


if __name__ == "__main__":
    docs = "".join(path.read_text() for path in Path(sys.argv[1]).glob("docs/*.md"))
    print(*documented(public_surface(), docs), sep="\n")
