"""Where the workers run, and what Slurm needs to know."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, NonNegativeInt, PositiveInt, model_validator

from hsdump.common.options import Name, Names, Options, as_list

CPUS_PER_GPU = 4  # vLLM runs three processes, plus the writers; a launcher's default is one CPU

_SBATCH_OPTION = re.compile(r"(?:--)?([a-z][a-z0-9-]+)(?:[= ](.*))?")
_SET_BY_HSDUMP = {"array", "nodes", "ntasks", "wrap"}


def _one_line(text: str) -> str:
    if not text or re.search(r"[\r\n\0]", text):
        raise ValueError("expected one line of text")
    return text


def _sbatch_option(text: str) -> str:
    match = _SBATCH_OPTION.fullmatch(text.strip())
    if not match:
        raise ValueError("expected one of sbatch's long options, such as qos=high or exclusive")
    name, value = match.groups()
    if name in _SET_BY_HSDUMP:
        raise ValueError(
            "hsdump sets that itself: a job is --tasks array tasks of --nodes-per-task each, "
            "and --max-running-tasks throttles it"
        )
    return name if value is None else f"{name}={value}"


Line = Annotated[str, AfterValidator(_one_line)]
SbatchOption = Annotated[Line, AfterValidator(_sbatch_option)]


class LauncherOptions(Options):
    help_group = "Several machines"

    launcher: Literal["local", "ray"] = "local"
    """Where the engines run: on this machine, or as actors on a Ray cluster."""
    ray_address: str | None = None
    """A Ray cluster's HOST:PORT. Default: $RAY_ADDRESS, else a running cluster, else a new one."""

    @model_validator(mode="after")
    def _address_is_for_ray(self) -> Self:
        if self.ray_address and self.launcher != "ray":
            raise ValueError("--ray-address has no effect without --launcher ray")
        return self


class SlurmOptions(Options):
    help_group = "Slurm"

    tasks: PositiveInt = 1
    """The array tasks to deal the pending units to."""
    nodes_per_task: PositiveInt = 1
    """Spread each task's one engine over this many nodes, by vLLM's -tp, -pp or -dp."""
    max_running_tasks: PositiveInt | None = None
    """The most tasks that run at once. Default: as many as Slurm has room for."""
    partition: Line | None = None
    """Slurm's partition."""
    account: Line | None = None
    """The account to charge."""
    gpus_per_task: NonNegativeInt | None = None
    """On each of its nodes. A task starts as many engines as fit. Default: those of one."""
    cpus_per_task: PositiveInt | None = None
    """CPUs on each of a task's nodes. Default: 4 for each GPU."""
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
