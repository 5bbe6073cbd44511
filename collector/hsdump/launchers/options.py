"""The settings of `submit`: those of `run`, and what Slurm needs."""

import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, NonNegativeInt, PositiveInt

from hsdump.config import RunConfig
from hsdump.core.options import Name, Names, Options, as_list

_SBATCH_OPTION = re.compile(r"(?:--)?([a-z][a-z0-9-]+)(?:[= ](.*))?")
_OUR_OWN = {"array", "nodes", "ntasks", "wrap"}


def _one_line(text: str) -> str:
    if not text or re.search(r"[\r\n\0]", text):
        raise ValueError("expected one line of text")
    return text


def _sbatch_option(text: str) -> str:
    if not (match := _SBATCH_OPTION.fullmatch(text.strip())):
        raise ValueError("expected one of sbatch's long options, such as qos=high or exclusive")
    name, value = match.groups()
    if name in _OUR_OWN:
        raise ValueError("hsdump sets that itself: a job is --tasks array tasks of one node each")
    return name if value is None else f"{name}={value}"


Line = Annotated[str, AfterValidator(_one_line)]
SbatchOption = Annotated[Line, AfterValidator(_sbatch_option)]


class SlurmOptions(Options):
    tasks: PositiveInt = 1
    """The array tasks to deal the pending units to."""
    partition: Line | None = None
    """Slurm's partition."""
    account: Line | None = None
    """The account to charge."""
    gpus_per_task: NonNegativeInt | None = None
    """A task starts an engine on each tensor-parallel group of them. Default: one group."""
    cpus_per_task: PositiveInt | None = None
    """CPUs for each task."""
    mem: Line | None = None
    """Memory for each task, such as 64G."""
    time: Line | None = None
    """A task's time limit, such as 4:00:00. Shortly before it, the task is requeued."""
    sbatch_option: Annotated[list[SbatchOption], BeforeValidator(as_list)] = []
    """Another of sbatch's long options, such as qos=high. Repeatable."""
    setup: Names = []
    """Shell code that each task runs first, such as 'module load cuda'. Repeatable."""
    container: Name | None = None
    """A shell command to run Python under, such as 'apptainer exec --nv hsdump.sif'."""
    python: Name | None = None
    """The tasks' Python. Default: this one, or python3 with --container."""
    max_requeues: NonNegativeInt = 100
    """A task that has been restarted this often no longer requeues itself."""


class SubmitConfig(SlurmOptions, RunConfig):
    """The flags of `hsdump submit`, with underscores."""

    @property
    def run_config(self) -> RunConfig:
        """Without Slurm's settings, so that one file serves `submit`, `run` and `plan`."""
        given = self.model_fields_set & RunConfig.model_fields.keys()
        return RunConfig(**{name: getattr(self, name) for name in given})
