"""The batch script of a Slurm array."""

import math
import re
import shlex
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from hsdump.engines.vllm.topology import Topology
from hsdump.jobs.launchers.options import CPUS_PER_GPU, SlurmOptions

# The status of a task that was stopped with work left. It is also what the shell reports when the
# signal comes before Python can handle it.
STOPPED_STATUS = 128 + signal.SIGUSR1
SHUTDOWN_SECONDS = 40  # after the grace time: to stop the engines and to requeue
REQUEUE_SECONDS = 10  # the last of those, in which a task that has not ended is killed

_BODY = """\
# Only hsdump gets the warning, so its engines live to finish the units in flight.
trap 'warned=${{warned:-$SECONDS}}; [ -z "$task" ] || kill -USR1 "$task" 2>/dev/null' USR1 TERM
{setup}
{command} "$SLURM_ARRAY_TASK_ID" &
task=$!
{other_nodes}[ -z "$warned" ] || kill -USR1 "$task"
while [ -z "$warned" ] && kill -0 "$task" 2>/dev/null; do wait "$task"; done  # a signal ends a wait
while kill -0 "$task" 2>/dev/null && (( SECONDS - warned < {stop_seconds} )); do sleep 0.1; done
if kill -KILL "$task" 2>/dev/null; then  # it hangs, and would miss its requeue
    status={stopped}
else
    wait "$task"
    status=$?
fi

# A job that was cancelled, or that Slurm requeues itself, is no longer RUNNING.
job="${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID"
if [[ $status == {stopped} || $status == {terminated} ]] &&
    [[ $(squeue --noheader --jobs="$job" --format=%T) == RUNNING ]]; then
    if (( ${{SLURM_RESTART_COUNT:-0}} < {max_requeues} )); then
        scontrol requeue "$job"
    else
        echo "--max-requeues ({max_requeues}) is used up. Submit again to do the rest." >&2
    fi
fi
exit "$status"
"""
# If the other nodes' step fails, the task stops and is requeued. Slurm ends that step with the job.
# Without --export, a job's --export=NONE would keep from them all that --setup sets.
_OTHER_NODES = """\
{{ srun --nodes={count} --ntasks={count} --relative=1 --kill-on-bad-exit=1 --export=ALL \\
    {cpus}{command} "$SLURM_ARRAY_TASK_ID" follow || kill -USR1 "$task"; }} &
"""


def batch_script(
    slurm: SlurmOptions,
    vllm_flags: Sequence[str],
    grace: float,
    job_file: Path,
    num_tasks: int,
    log_folder: Path,
) -> str:
    """Return a script that runs one task of `job_file`, and requeues it if it is interrupted."""
    gpus = slurm.gpus_per_task
    if gpus is None:
        gpus = Topology.of(vllm_flags).gpus_per_node
    cpus = slurm.cpus_per_task
    # sbatch refuses --cpus-per-task together with --cpus-per-gpu.
    if not cpus and not any(option.startswith("cpus-per-") for option in slurm.sbatch_option):
        cpus = CPUS_PER_GPU * gpus or None
    # Slurm's file patterns cannot spell a backslash, nor can its directives a line break.
    slurm_can_log = not re.search(r"[\\\r\n]", str(log_folder))
    log_pattern = str(log_folder).replace("%", "%%") + "/slurm-%A_%a.log"
    throttle = f"%{slurm.max_running_tasks}" if slurm.max_running_tasks else ""
    values = {
        "job-name": "hsdump",
        "array": f"0-{num_tasks - 1}{throttle}",
        "nodes": slurm.nodes_per_task,
        "ntasks": slurm.nodes_per_task,
        "gres": f"gpu:{gpus}" if gpus else None,
        "cpus-per-task": cpus,
        "mem": slurm.mem,
        "time": slurm.time,
        "partition": slurm.partition,
        "account": slurm.account,
        "signal": f"B:USR1@{math.ceil(grace) + SHUTDOWN_SECONDS}",
        "output": log_pattern if slurm_can_log else "/dev/null",
        "open-mode": "append",
    }
    options = [f"{name}={value}" for name, value in values.items() if value is not None]
    lines = ["#!/bin/bash", *map(_directive, [*options, "requeue", *slurm.sbatch_option]), ""]
    if not slurm_can_log:
        name = '"/slurm-${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID.log"'
        lines.append(f"exec >>{shlex.quote(str(log_folder))}{name} 2>&1")
    return "\n".join([*lines, "task= warned=", _body(slurm, job_file, cpus, grace)])


def after_flags(job_id: str) -> list[str]:
    """Return sbatch's flags for an array that starts once that one has succeeded, or else never."""
    return [f"--dependency=afterok:{job_id}", "--kill-on-invalid-dep=yes"]


def chain_script(first: str, second: str) -> str:
    """Return a script that submits two arrays, as `submit --regenerate` does."""
    after = " ".join(after_flags('"${first%%;*}"'))
    lines = [
        "#!/bin/bash",
        "set -e",
        f"first=$(sbatch --parsable <<<{shlex.quote(first)})",
        f"sbatch {after} <<<{shlex.quote(second)}",
    ]
    return "\n".join(lines) + "\n"


def _body(slurm: SlurmOptions, job_file: Path, cpus: int | None, grace: float) -> str:
    python = slurm.python or ("python3" if slurm.container else sys.executable)
    command = shlex.join([python, "-P", "-m", "hsdump.jobs.launchers.slurm_task", str(job_file)])
    if slurm.container:
        command = f"{slurm.container.strip()} {command}"
    setup = other_nodes = ""
    if slurm.setup:
        blocks = (block.replace("\r\n", "\n") for block in slurm.setup)
        setup = "\n".join(["", "set -e", *blocks, "set +eu", ""])
    if slurm.nodes_per_task > 1:
        cpu_flag = f"--cpus-per-task={cpus} " if cpus else ""
        count = slurm.nodes_per_task - 1
        other_nodes = _OTHER_NODES.format(count=count, cpus=cpu_flag, command=command)
    return _BODY.format(
        setup=setup,
        command=command,
        other_nodes=other_nodes,
        stop_seconds=math.ceil(grace) + SHUTDOWN_SECONDS - REQUEUE_SECONDS,
        stopped=STOPPED_STATUS,
        terminated=128 + signal.SIGTERM,
        max_requeues=slurm.max_requeues,
    )


def _directive(option: str) -> str:
    """Return an #SBATCH line. sbatch reads quotes and backslashes in it, and expands nothing."""
    name, equals, value = option.partition("=")
    if not re.fullmatch(r"[\w%@:,./=+-]*", value, re.ASCII):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH --{name}{equals}{value}"
