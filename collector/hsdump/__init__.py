"""Hidden states for training speculative-decoding drafters.

The names below are the whole public interface. They load on first use, so importing is quick.
"""

import importlib
from typing import Any

_EXPORTS = {
    "HsdumpError": "hsdump.core.errors",
    "UsageError": "hsdump.core.errors",
    "RunConfig": "hsdump.config",
    "run": "hsdump.running.job",
    "RunResult": "hsdump.running.job",
    "SubmitConfig": "hsdump.launchers.options",
    "submit": "hsdump.launchers.slurm",
    "open": "hsdump.reading.dataset",
    "LengthBucketSampler": "hsdump.reading.batching",
    "PadCollator": "hsdump.reading.batching",
    "verify": "hsdump.verification.verifier",
    "plan": "hsdump.planning.report",
    "PlanReport": "hsdump.planning.report",
    "status": "hsdump.dump.status",
    "Status": "hsdump.dump.status",
    "ExportConfig": "hsdump.trainers.options",
    "export": "hsdump.exporting.export",
    "VocabConfig": "hsdump.trainers.options",
    "vocab": "hsdump.trainers.vocab",
    "GenerateConfig": "hsdump.generation.config",
    "BatchConfig": "hsdump.generation.config",
    "ReadoutConfig": "hsdump.generation.config",
    "GenerationSummary": "hsdump.generation.progress",
    "generate": "hsdump.generation.generate",
    "batch": "hsdump.generation.batch",
    "readout": "hsdump.generation.readout",
}
__all__ = sorted(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'hsdump' has no attribute {name!r}")
    return getattr(importlib.import_module(_EXPORTS[name]), name)


def __dir__() -> list[str]:
    return __all__
