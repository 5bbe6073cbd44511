"""Hidden states for training speculative-decoding drafters.

The names in `__all__` are the whole public interface. Each loads on first use, to import quickly.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hsdump.common.errors import HsdumpError as HsdumpError
    from hsdump.common.errors import UsageError as UsageError
    from hsdump.dataset.batching import LengthBucketSampler as LengthBucketSampler
    from hsdump.dataset.batching import PadCollator as PadCollator
    from hsdump.dataset.dataset import open as open
    from hsdump.dataset.select.options import SelectConfig as SelectConfig
    from hsdump.dataset.select.select import select as select
    from hsdump.dataset.verify.verifier import verify as verify
    from hsdump.jobs.api import plan as plan
    from hsdump.jobs.api import run as run
    from hsdump.jobs.api import submit as submit
    from hsdump.jobs.config import RunConfig as RunConfig
    from hsdump.jobs.config import SubmitConfig as SubmitConfig
    from hsdump.jobs.generate.batch import batch as batch
    from hsdump.jobs.generate.config import BatchConfig as BatchConfig
    from hsdump.jobs.generate.config import GenerateConfig as GenerateConfig
    from hsdump.jobs.generate.config import ReadoutConfig as ReadoutConfig
    from hsdump.jobs.generate.generate import generate as generate
    from hsdump.jobs.generate.progress import GenerationSummary as GenerationSummary
    from hsdump.jobs.generate.readout import readout as readout
    from hsdump.jobs.job import RunResult as RunResult
    from hsdump.prepare.plan.report import PlanReport as PlanReport
    from hsdump.store.dump.status import Status as Status
    from hsdump.store.dump.status import status as status
    from hsdump.training.export.export import export as export
    from hsdump.training.export.options import ExportConfig as ExportConfig
    from hsdump.training.export.options import VocabConfig as VocabConfig
    from hsdump.training.vocab import vocab as vocab
else:
    _MODULES = {
        "HsdumpError": "common.errors",
        "UsageError": "common.errors",
        "RunConfig": "jobs.config",
        "SubmitConfig": "jobs.config",
        "run": "jobs.api",
        "plan": "jobs.api",
        "submit": "jobs.api",
        "RunResult": "jobs.job",
        "PlanReport": "prepare.plan.report",
        "open": "dataset.dataset",
        "LengthBucketSampler": "dataset.batching",
        "PadCollator": "dataset.batching",
        "verify": "dataset.verify.verifier",
        "status": "store.dump.status",
        "Status": "store.dump.status",
        "ExportConfig": "training.export.options",
        "export": "training.export.export",
        "VocabConfig": "training.export.options",
        "vocab": "training.vocab",
        "SelectConfig": "dataset.select.options",
        "select": "dataset.select.select",
        "GenerateConfig": "jobs.generate.config",
        "BatchConfig": "jobs.generate.config",
        "ReadoutConfig": "jobs.generate.config",
        "GenerationSummary": "jobs.generate.progress",
        "generate": "jobs.generate.generate",
        "batch": "jobs.generate.batch",
        "readout": "jobs.generate.readout",
    }
    __all__ = sorted(_MODULES)

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module 'hsdump' has no attribute {name!r}")
        return getattr(importlib.import_module(f"hsdump.{_MODULES[name]}"), name)

    def __dir__():
        return __all__
