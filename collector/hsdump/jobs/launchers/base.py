"""What launchers share: carrying a worker's settings to another node, perhaps days later.

A launcher calls `plan_job` and `find_work`, has a `Worker` dump those units somewhere, and then
calls `conclude`.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hsdump.common.errors import UsageError
from hsdump.common.options import given_values, split
from hsdump.common.weights import weights_revision
from hsdump.engines.vllm.vllm_flags import without_flag
from hsdump.jobs.work import Backlog
from hsdump.jobs.worker import WorkerSettings
from hsdump.store.dump.folder import Dump


def portable_settings(settings: WorkerSettings, dump: Dump) -> dict[str, Any]:
    """Flat, in JSON's types, with absolute paths and with no key."""
    model, servers = settings.engines.model, settings.engines.servers
    is_folder = os.path.isdir(model.model)
    on_hub = not is_folder and not os.path.isabs(dump.settings.model)
    values = given_values(settings) | {
        "api_key": None,
        "vllm_args": without_flag(servers.vllm_flags, "--model"),  # with vLLM's --config read
        "output_dir": dump.root,
        "model": os.path.abspath(model.model) if is_folder else model.model,
        # A branch may move while the job waits.
        "revision": (on_hub and dump.settings.revision) or model.revision,
        "lora": servers.lora_path and f"{servers.lora_name}={os.path.abspath(servers.lora_path)}",
    }
    return {
        name: os.fspath(value) if isinstance(value, Path) else value
        for name, value in sorted(values.items())
    }


def receive_settings(
    values: Mapping[str, Any], only: Sequence[int] | None
) -> tuple[WorkerSettings, Backlog]:
    """On the worker's node. It does not plan, so it checks here that the weights are the same."""
    settings = split(WorkerSettings, values)
    dump, engines = Dump(settings.output.output_dir), settings.engines
    recorded = [
        (engines.model.model, dump.settings.revision),
        (engines.servers.lora_path, dump.settings.lora),
    ]
    for folder, revision in recorded:
        if folder and os.path.isabs(folder):
            if not os.path.isdir(folder):
                raise UsageError(f"{folder} is missing on this node: put it on shared storage")
            if revision and weights_revision(folder) != revision:
                raise UsageError(
                    f"the weights in {folder} are not those that {dump.root} was planned with: "
                    "restore them, or use another --output-dir"
                )
    return settings, Backlog(dump, only)
