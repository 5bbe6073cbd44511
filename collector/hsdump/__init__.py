"""Hidden states for training speculative-decoding drafters.

The names in `__all__` are the whole public interface. Each loads on first use, to import quickly.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hsdump.api import plan as plan
    from hsdump.api import run as run
    from hsdump.api import submit as submit
    from hsdump.config import RunConfig as RunConfig
    from hsdump.config import SubmitConfig as SubmitConfig
    from hsdump.core.errors import HsdumpError as HsdumpError
    from hsdump.core.errors import UsageError as UsageError
    from hsdump.dump.status import Status as Status
    from hsdump.dump.status import status as status
    from hsdump.exporting.export import export as export
    from hsdump.exporting.options import ExportConfig as ExportConfig
    from hsdump.exporting.options import VocabConfig as VocabConfig
    from hsdump.exporting.vocab import vocab as vocab
    from hsdump.generation.batch import batch as batch
    from hsdump.generation.config import BatchConfig as BatchConfig
    from hsdump.generation.config import GenerateConfig as GenerateConfig
    from hsdump.generation.config import ReadoutConfig as ReadoutConfig
    from hsdump.generation.generate import generate as generate
    from hsdump.generation.progress import GenerationSummary as GenerationSummary
    from hsdump.generation.readout import readout as readout
    from hsdump.planning.report import PlanReport as PlanReport
    from hsdump.reading.batching import LengthBucketSampler as LengthBucketSampler
    from hsdump.reading.batching import PadCollator as PadCollator
    from hsdump.reading.dataset import open as open
    from hsdump.running.job import RunResult as RunResult
    from hsdump.selecting.options import SelectConfig as SelectConfig
    from hsdump.selecting.select import select as select
    from hsdump.verification.verifier import verify as verify
else:
    _MODULES = {
        "HsdumpError": "core.errors",
        "UsageError": "core.errors",
        "RunConfig": "config",
        "SubmitConfig": "config",
        "run": "api",
        "plan": "api",
        "submit": "api",
        "RunResult": "running.job",
        "PlanReport": "planning.report",
        "open": "reading.dataset",
        "LengthBucketSampler": "reading.batching",
        "PadCollator": "reading.batching",
        "verify": "verification.verifier",
        "status": "dump.status",
        "Status": "dump.status",
        "ExportConfig": "exporting.options",
        "export": "exporting.export",
        "VocabConfig": "exporting.options",
        "vocab": "exporting.vocab",
        "SelectConfig": "selecting.options",
        "select": "selecting.select",
        "GenerateConfig": "generation.config",
        "BatchConfig": "generation.config",
        "ReadoutConfig": "generation.config",
        "GenerationSummary": "generation.progress",
        "generate": "generation.generate",
        "batch": "generation.batch",
        "readout": "generation.readout",
    }
    __all__ = sorted(_MODULES)

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module 'hsdump' has no attribute {name!r}")
        return getattr(importlib.import_module(f"hsdump.{_MODULES[name]}"), name)

    def __dir__():
        return __all__
