"""The settings of new states, as a plan or a feed begins them."""

import os
from dataclasses import asdict
from typing import Any

from hsdump.common.errors import UsageError
from hsdump.common.model_facts import ModelFacts
from hsdump.common.weights import weights_revision
from hsdump.store.dump.settings import DumpSettings
from hsdump.store.formats import FORMATS
from hsdump.store.states.layout import StateSpec


def state_settings(
    facts: ModelFacts, spec: StateSpec, format: str, adapter: str | None, **of_tokens: Any
) -> DumpSettings:
    resolved = FORMATS[format].resolve(spec)
    return DumpSettings(
        format_version=resolved.newest_version,
        format=resolved.name,
        model=facts.name,
        revision=facts.revision,
        lora=_adapter_revision(adapter) if adapter else None,
        lora_path=os.path.abspath(adapter) if adapter else None,
        num_layers=facts.num_layers,
        vocab_size=facts.vocab_size,
        **asdict(spec),
        **of_tokens,
    )


def _adapter_revision(folder: str) -> str:
    """Never None: that would read as no adapter, and let a resume mix the two."""
    if not os.path.isdir(folder) or not (revision := weights_revision(folder)):
        raise UsageError(f"--lora {folder}: expected a folder with an adapter's weights")
    return revision
