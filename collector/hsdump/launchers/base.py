"""Carrying a planned job's settings to a worker on another node, perhaps days later."""

import os
from typing import Any

from hsdump.config import MetricsOptions, RunConfig, ShareOptions
from hsdump.core.errors import UsageError
from hsdump.core.weights import weights_revision
from hsdump.dump.folder import Dump
from hsdump.inputs.options import InputOptions
from hsdump.tokens.options import TemplateOptions

# What only the process that plans has a use for.
_LEFT_OUT = {
    *InputOptions.model_fields,
    *TemplateOptions.model_fields,
    *ShareOptions.model_fields,
    *MetricsOptions.model_fields,
    *("limit", "strict", "api_key", "launcher", "ray_address"),
}


def worker_settings(config: RunConfig, dump: Dump) -> dict[str, Any]:
    """What the engines need, as JSON's types. It names no input and holds no key."""
    settings = dump.settings
    on_hub = not os.path.isabs(settings.model) and not os.path.isdir(config.model)
    return config.model_dump(mode="json", include=RunConfig.model_fields.keys() - _LEFT_OUT) | {
        "input_file": [],
        "output_dir": str(dump.root),
        "model": os.path.abspath(config.model) if os.path.isdir(config.model) else config.model,
        # A branch may move while the job waits.
        "revision": (on_hub and settings.revision) or config.revision,
        "lora": config.lora_path and f"{config.lora_name}={os.path.abspath(config.lora_path)}",
    }


def open_dump(config: RunConfig) -> Dump:
    """A worker does not plan, so this is where it notices weights that have been replaced."""
    dump = Dump(config.output_dir)
    recorded = [(config.model, dump.settings.revision), (config.lora_path, dump.settings.lora)]
    for folder, revision in recorded:
        if folder and os.path.isabs(folder):
            if not os.path.isdir(folder):
                raise UsageError(f"{folder} is missing on this node: put it on shared storage")
            if revision and weights_revision(folder) != revision:
                raise UsageError(
                    f"the weights in {folder} are not those that {dump.root} was planned with: "
                    "restore them, or use another --output-dir"
                )
    return dump
