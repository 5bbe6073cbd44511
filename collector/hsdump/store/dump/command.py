"""command.json: the last command's inputs and flags, so that `--output-dir` alone resumes."""

import contextlib
import glob
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hsdump.common.commit import commit_if_changed
from hsdump.common.errors import HsdumpError
from hsdump.common.globs import matching
from hsdump.common.outages import is_folder, is_present, raise_if_outage, read_if_present
from hsdump.common.terminal import is_secret_flag, log
from hsdump.common.weights import code_hash
from hsdump.store.dump.ownership import starts_like
from hsdump.store.dump.plan import Plan
from hsdump.store.dump.settings import DumpSettings

FILE_NAME = "command.json"

_START = b'{\n  "hsdump_command": 1,'
_FROM_DUMP = (
    "model",
    "format",
    "dtype",
    "window",
    "chat_template_kwargs",
    "train_on",
    "max_seq_len",
    "on_too_long",
    "per_turn",
    "ids_per_source",
    "mm_processor_kwargs",
)
_PATHS = "chat_template", "channel_dir", "image_root"
_SAMPLE_SIZE = {"sample", "token_budget"}
_ENGINE_CHOICE = {"engine", "base_url", "vllm_args"}
_ENGINE = {*_ENGINE_CHOICE, "meta_channel_id", "channel_dir"}
# These can run code, send a key away or reach a host, so a copied dump must not set them.
_TRUSTED = _ENGINE - {"engine"} | {"trust_remote_code", "fetch_images", "regenerate_args"}
# vLLM's flags that take code from another repository or revision than the model's.
_OTHER_CODE_FLAG = re.compile(r"--(tokenizer(?![-_]mode)|.*revision|hf.config.path|config\b)")
_KEPT = {"revision", "shard_size", "no_shared_prefixes", "host_buffer", "dismiss", "keep_removed"}
_KEPT |= {"weights", "seed", "drop_duplicates", *_SAMPLE_SIZE, *_PATHS, *_ENGINE, *_TRUSTED}


def remember_command(plan: Plan, given: Mapping[str, Any]) -> None:
    """Write command.json, without secrets. If that fails, the run goes on without it."""
    path = plan.root / FILE_NAME
    values = {name: given[name] for name in sorted(given) if given[name] and _is_kept(name)}
    if not values.keys() & _SAMPLE_SIZE:
        values.pop("seed", None)  # it was for --regenerate
    values |= {name: os.path.abspath(values[name]) for name in _PATHS if name in values}
    values["input_file"] = [absolute_input(name) for name in given["input_file"]]
    if lora := given.get("lora"):
        values["lora_name"] = lora.partition("=")[0]
    if any("@" in url or "?" in url for url in values.get("base_url", ())):
        del values["base_url"]
    if "vllm_args" in values:
        values["vllm_args"] = _without_secrets(values["vllm_args"])
    with contextlib.suppress(HsdumpError, OSError):
        document = {"hsdump_command": 1, "made_for": _made_for(plan), "home": _home(plan.root)}
        if _trust_in(values):
            document["trusted_code"] = _code_of(given["model"], DumpSettings.of(plan.root).revision)
        data = json.dumps(document | {"settings": values}, indent=2).encode()
        if values["input_file"] and (not path.exists() or starts_like(path.read_bytes(), _START)):
            commit_if_changed(plan.root, path, data + b"\n")


def own_settings(root: Path, given: Mapping[str, Any]) -> dict[str, Any]:
    """Complete the given settings with the dump's own. The given ones win."""
    settings, values = DumpSettings.of(root), _recall(root)
    values |= settings.model_dump(include=set(_FROM_DUMP))
    values |= {
        "layers": list(settings.layers) or "final",
        "no_final_state": not settings.final_state,
    }
    adapter_name = values.pop("lora_name", "adapter")
    if settings.lora_path:
        values["lora"] = f"{adapter_name}={settings.lora_path}"
    if settings.revision and not os.path.isabs(settings.model):  # a branch may have moved since
        values["revision"] = settings.revision
    if "model" in given:
        values.pop("revision", None)
    if any(given.get(name) for name in _ENGINE_CHOICE):
        values = {name: value for name, value in values.items() if name not in _ENGINE}
    _withdraw_trust_from_other_code(root, settings, values, given)
    if given.keys() & _SAMPLE_SIZE:
        for name in _SAMPLE_SIZE - given.keys():
            values.pop(name, None)
    if "input_file" not in given:
        inputs = values.get("input_file", [])
        if not inputs or any(os.path.isabs(n) and not _exists(n) for n in inputs):
            log(f"The inputs of {root} are gone or not recorded, so this dumps what is planned.")
            values["input_file"] = []
            values.pop("chat_template", None)
            values.pop("image_root", None)
    return values | {name: value for name, value in given.items() if value != []}


def may_fetch_images(root: Path) -> bool:
    """Whether the last command allowed --fetch-images. False for a copied or moved dump."""
    return bool(_recall(root).get("fetch_images"))


def _withdraw_trust_from_other_code(
    root: Path, settings: DumpSettings, recalled: dict[str, Any], given: Mapping[str, Any]
) -> None:
    """Keep a recalled --trust-remote-code only for the very code for which it was given."""
    trusted = recalled.pop("trusted_code", None)
    names = _trust_in(recalled)
    if not names or given.get("trust_remote_code"):
        return
    trusted = trusted or _code_of(settings.model, settings.revision)  # release 0.1 recorded none
    wanted = recalled | dict(given)
    names_other_code = _OTHER_CODE_FLAG.search(str(given.get("vllm_args")))
    if names_other_code or _code_of(wanted["model"], wanted.get("revision")) != trusted:
        log(f"{root} trusts other code than this, so give these again: {', '.join(names)}.")
        for name in names:
            del recalled[name]


def _trust_in(values: Mapping[str, Any]) -> list[str]:
    """Name the settings that let a model run its own code."""
    names = ["trust_remote_code"] if values.get("trust_remote_code") else []
    return names + ["vllm_args"] * ("--trust-remote-code" in values.get("vllm_args", ()))


def _code_of(model: str, revision: str | None) -> str:
    return code_hash(model) if is_folder(model) else f"{model}@{revision}"


def _recall(root: Path) -> dict[str, Any]:
    """Read the settings in command.json. None apply if it is lost, damaged or another dump's."""
    try:
        document = json.loads(read_if_present(root / FILE_NAME) or b"")
        if document["made_for"] != _made_for(Plan(root)):
            return {}
        values = {n: v for n, v in document["settings"].items() if _is_kept(n) or n == "lora_name"}
        values["trusted_code"] = document.get("trusted_code")
        is_home = document["home"] == _home(root)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise_if_outage(error, root / FILE_NAME)
        return {}
    untrusted = sorted(values.keys() & _TRUSTED)
    if untrusted and not is_home:
        log(f"{root} has been copied or moved, so give these again: {', '.join(untrusted)}.")
        return {name: value for name, value in values.items() if name not in untrusted}
    return values


def _is_kept(name: str) -> bool:
    is_input = name.startswith(("input_", "dataset_")) or name.endswith("_column")
    return is_input or name in _KEPT


def _made_for(plan: Plan) -> list[str]:
    """Identify the plan by its first input, so that another dump's command.json is noticed."""
    return plan.parts[-1].input.fingerprints[:1] if plan.parts else []


def _home(root: Path) -> str:
    """Identify this very folder. A copy or a move changes the path or the inode."""
    return f"{root.resolve()}:{(root / DumpSettings.file_name).stat().st_ino}"


def _exists(name: str) -> bool:
    return is_present(name) or any(matching(name))


def absolute_input(name: str) -> str:
    """Make a path or a glob absolute. Any other name is a dataset on the hub, and stays."""
    name = os.path.expanduser(name)
    if is_present(name):
        return os.path.abspath(name)
    return os.path.join(glob.escape(os.getcwd()), name) if _exists(name) else name


def _without_secrets(words: list[str]) -> list[str]:
    follows_flag = [False, *(is_secret_flag(word) and "=" not in word for word in words)]
    return [
        word
        for word, is_value in zip(words, follows_flag, strict=False)
        if not is_secret_flag(word) and not (is_value and not word.startswith("--"))
    ]
