"""Carrying a worker's settings to another node, where it may start days later."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hsdump.common.errors import UsageError
from hsdump.common.options import given_values, split
from hsdump.common.weights import recall_hashes, same_weights, weights_revision
from hsdump.engines.vllm.flags import without_flag
from hsdump.jobs.work import Backlog
from hsdump.jobs.worker import WorkerSettings
from hsdump.store.dump.folder import Dump


def portable_settings(settings: WorkerSettings, dump: Dump) -> dict[str, Any]:
    """Return the settings as flat JSON values, with absolute paths and without the API key."""
    model, servers = settings.engines.model, settings.engines.servers
    is_folder = os.path.isdir(model.model)
    is_on_hub = not is_folder and not os.path.isabs(dump.settings.model)
    # Pin the commit that was planned with, since a branch may move while the job waits.
    planned_commit = dump.settings.revision if is_on_hub else None
    values = given_values(settings) | {
        "api_key": None,
        "vllm_args": without_flag(servers.vllm_flags, "--model"),  # with vLLM's --config read
        "output_dir": dump.root,
        "model": os.path.abspath(model.model) if is_folder else model.model,
        "revision": planned_commit or model.revision,
        "lora": servers.lora_path and f"{servers.lora_name}={os.path.abspath(servers.lora_path)}",
    }
    return {
        name: os.fspath(value) if isinstance(value, Path) else value
        for name, value in sorted(values.items())
    }


def receive_settings(
    values: Mapping[str, Any], only: Sequence[int] | None
) -> tuple[WorkerSettings, Backlog]:
    """Undo `portable_settings` on the worker's node, and check that it has the planned weights."""
    settings = split(WorkerSettings, values)
    dump, engines = Dump(settings.output.output_dir), settings.engines
    recall_hashes(dump.root)
    recorded = [
        (engines.model.model, dump.settings.revision),
        (engines.servers.lora_path, dump.settings.lora),
    ]
    for folder, revision in recorded:
        if folder and os.path.isabs(folder):
            if not os.path.isdir(folder):
                raise UsageError(f"{folder} is missing on this node: put it on shared storage")
            if revision and not same_weights(weights_revision(folder), revision):
                raise UsageError(
                    f"the weights in {folder} are not those that {dump.root} was planned with: "
                    "restore them, or use another --output-dir"
                )
    return settings, Backlog(dump, only)
