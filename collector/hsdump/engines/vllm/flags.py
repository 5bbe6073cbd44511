"""Parses vLLM's flags into one spelling, so that hsdump reads a command line as vLLM will."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from hsdump.common.errors import UsageError
from hsdump.common.text import decode_yaml, yaml_problem

SHORT = {
    "-q": "--quantization",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpn": "--data-parallel-rank",
    "-dpr": "--data-parallel-start-rank",
    "-dpl": "--data-parallel-size-local",
    "-dpb": "--data-parallel-backend",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpe": "--data-parallel-external-lb",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-sc": "--speculative-config",
    "-cc": "--compilation-config",
}
# The flags that hsdump reads, and flags with similar names. Only their abbreviations are expanded.
KNOWN = {
    *SHORT.values(),
    *[
        "--additional-config",
        "--api-key",
        "--api-server-count",
        "--chat-template",
        "--config",
        "--default-chat-template-kwargs",
        "--distributed-executor-backend",
        "--enable-auto-tool-choice",
        "--enable-dbo",
        "--enable-elastic-ep",
        "--grpc",
        "--headless",
        "--hf-token",
        "--host",
        "--kv-cache-memory-bytes",
        "--kv-sharing-fast-prefill",
        "--master-addr",
        "--model",
        "--no-enforce-eager",
        "--reasoning-config",
        "--reasoning-parser",
        "--runner",
        "--spec-method",
        "--spec-model",
        "--ssl-certfile",
        "--ssl-keyfile",
        "--structured-outputs-config",
        "--tokenizer",
        "--tokenizer-mode",
        "--tool-call-parser",
        "--trust-remote-code",
        "--ubatch-size",
        "--uds",
        "--worker-cls",
    ],
}
# Switches without a --no- form, which a config file turns off by leaving them out.
ONLY_ON = {
    "--aggregate-engine-logging",
    "--data-parallel-multi-port-external-lb",
    "--disable-log-stats",
    "--grpc",
    "--headless",
}
_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)(?:\.([^=]+))?(?:=(.*))?", re.DOTALL)


def normalise(words: Sequence[str]) -> list[str]:
    """Return the flags as `--long-name value`, with --config read and dotted keys made JSON."""
    flags = list(_parse(_without_command(words)))
    files = [values for name, _, values in flags if name == "--config"]
    if any(len(values) != 1 for values in files):
        raise UsageError("vLLM's --config takes one YAML file")
    from_files = [flag for (file,) in files for flag in _parse(_read_config(Path(file)))]
    result: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    for name, keys, values in [*from_files, *flags]:
        if keys:
            _set_key(objects.setdefault(name, flag_object(result, name)), name, keys, values)
        elif name != "--config":
            is_dashed = len(values) == 1 and _FLAG.fullmatch(values[0])  # as in --flag=-x
            result += [f"{name}={values[0]}"] if is_dashed else [name, *values]
    return result + [word for name, value in objects.items() for word in (name, json.dumps(value))]


def flag_value(flags: Sequence[str], name: str) -> str | None:
    """Return a flag's last value in normalised flags: "" for a bare flag, None if it is absent."""
    found = None
    for other, _, values in _parse(flags):
        if other == name:
            found = values[0] if values else ""
        elif other == f"--no-{name[2:]}":
            found = None
    return found


def without_flag(flags: Sequence[str], name: str) -> list[str]:
    kept, is_dropped = [], False
    for word in flags:
        if _FLAG.fullmatch(word):  # a value shares the fate of the flag before it
            is_dropped = word.partition("=")[0] == name
        if not is_dropped:
            kept.append(word)
    return kept


def flag_object(flags: Sequence[str], name: str) -> dict[str, Any]:
    """Return a flag's JSON object, which is empty if the flag is absent."""
    try:
        return dict(json.loads(flag_value(flags, name) or "{}"))
    except (ValueError, TypeError):
        raise UsageError(f"vLLM's {name} must be one JSON object") from None


def flag_count(flags: Sequence[str], name: str) -> int:
    """Return a flag's number of GPUs, ranks or nodes, which is 1 if the flag is absent."""
    value = flag_value(flags, name)
    if value is not None and not (value.isdecimal() and int(value)):
        raise UsageError(f"vLLM's {name} {value!r} is not a number above 0")
    return int(value or 1)


def _without_command(words: Sequence[str]) -> list[str]:
    """Turn a pasted `vllm serve MODEL ...`, line breaks included, into `--model MODEL ...`."""
    words = [word.lstrip("\r\n") for word in words if not re.fullmatch(r"\\|[\r\n]+", word)]
    words = words[2:] if words[:2] == ["vllm", "serve"] else words
    return ["--model", *words] if words and not words[0].startswith("-") else words


def _parse(words: Sequence[str]) -> Iterator[tuple[str, str | None, list[str]]]:
    """Yield each flag's long name, its dotted keys (`--name.a.b`) if any, and its values."""
    starts = [(at, match) for at, word in enumerate(words) if (match := _FLAG.fullmatch(word))]
    if words and (not starts or starts[0][0]):
        raise UsageError("vLLM's flags must begin with a flag, or with `vllm serve`")
    ends = [at for at, _ in starts[1:]] + [len(words)]
    for (at, match), end in zip(starts, ends, strict=False):
        name, keys, value = match.groups()
        inline = [] if value is None else [value]
        yield _long_name(name), keys, [*inline, *words[at + 1 : end]]


def _long_name(name: str) -> str:
    if not name.startswith("--"):
        if stuck := re.fullmatch(r"(-[nr])\d+", name):  # as in -n2
            raise UsageError(
                f"vLLM's flag {name} is unclear: write {SHORT[stuck[1]]} and its value"
            )
        return SHORT.get(name, name)
    name = name.replace("_", "-")
    meant = [name] if name in KNOWN else sorted(k for k in KNOWN if k.startswith(name))
    meant = [full for full in meant if full == meant[0] or not full.startswith(meant[0])]
    if len(meant) > 1:
        raise UsageError(f"vLLM's flag {name} could be {' or '.join(meant)}: spell it out")
    return meant[0] if meant else name


def _read_config(path: Path) -> list[str]:
    try:
        settings = dict(yaml.safe_load(decode_yaml(path.read_bytes())) or {})
    except OSError as error:
        raise UsageError(f"cannot read vLLM's --config {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        raise UsageError(f"vLLM's --config {path} is not YAML: {yaml_problem(error)}") from None
    except (yaml.YAMLError, ValueError, TypeError):  # their messages could quote an API key
        raise UsageError(f"vLLM's --config {path} is not a YAML mapping of flags") from None
    words = []
    for key, value in settings.items():
        name = f"--{key}"
        if "." not in name:
            name = name.replace("_", "-")
        if value is False:
            if name not in ONLY_ON and not name.startswith("--no-"):
                words.append(f"--no-{name[2:]}")
        elif value is True:
            words.append(name)
        elif isinstance(value, list):
            words += [name, *map(str, value)] if value else []
        elif value is not None:
            words.append(f"{name}={json.dumps(value) if isinstance(value, dict) else value}")
    return words


def _set_key(target: dict[str, Any], name: str, keys: str, values: list[str]) -> None:
    if len(values) != 1:
        raise UsageError(f"vLLM's {name}.{keys} takes one value")
    *outer, last = keys.removesuffix("+").split(".")
    for key in outer:
        target = target.setdefault(key, {})
        if not isinstance(target, dict):
            raise UsageError(f"vLLM's {name}.{keys} contradicts another flag")
    if keys.endswith("+"):
        target[last] = [*target.get(last, []), *values[0].split(",")]
        return
    try:
        target[last] = json.loads(values[0])
    except ValueError:
        size = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT])", values[0])  # vLLM's 80g and 1K
        target[last] = _size(*size.groups()) if size else values[0]


def _size(number: str, unit: str) -> int:
    base = 1000 if unit.islower() else 1024
    return int(float(number) * base ** ("kmgt".index(unit.lower()) + 1))
