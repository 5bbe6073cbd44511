"""A real Slurm cluster of two nodes, on this machine's loopback, run by this user."""

import contextlib
import os
import pwd
import re
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import mock

from support.clusters import with_system_programs
from support.servers import free_port
from support.watching import wait_until

MAX_ARRAY_SIZE = 8


def slurm(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def field(task, name):
    """One of the values that `scontrol show job` gives for an array task."""
    return re.search(rf"\b{name}=(\S*)", slurm("scontrol", "show", "job", task))[1]


def await_state(task, state, restarts):
    def reached():
        now = field(task, "JobState")
        if (now, field(task, "Restarts")) == (state, str(restarts)):
            return True
        assert now not in ("COMPLETED", "FAILED", "CANCELLED"), slurm(
            "scontrol", "show", "job", task
        )

    wait_until(reached, lambda: slurm("scontrol", "show", "job", task))


def release(task):
    """A requeued task would wait for two minutes."""
    time.sleep(2)  # a node refuses a launch in the second in which it revoked the job's credential
    slurm("scontrol", "update", f"jobid={task}", "StartTime=now")


def _settings(folder):
    host, user = socket.gethostname().partition(".")[0], pwd.getpwuid(os.geteuid()).pw_name
    return f"""
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={free_port()}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.sock
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldPidFile={folder}/ctld.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
MaxArraySize={MAX_ARRAY_SIZE}
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={free_port()} CPUs=1
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={free_port()} CPUs=1
PartitionName=spot Nodes=n1,n2 Default=YES State=UP PriorityTier=1
PartitionName=urgent Nodes=n1,n2 State=UP PriorityTier=2
"""


@contextlib.contextmanager
def slurm_cluster():
    """Jobs in the partition `urgent` pre-empt those in the default one."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        log = stack.enter_context((folder / "log").open("wb"))

        def start(*command):
            daemon = subprocess.Popen(command, stdout=log, stderr=log, env=with_system_programs())
            stack.callback(daemon.wait, 60)
            stack.callback(daemon.terminate)

        (folder / "slurm.conf").write_text(_settings(folder))
        stack.enter_context(mock.patch.dict(os.environ, SLURM_CONF=str(folder / "slurm.conf")))
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.sock", *files)
        wait_until((folder / "munge.sock").exists, (folder / "log").read_text)
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", "n1")
        start("slurmd", "-D", "-N", "n2")
        states = "sinfo", "--noheader", "--partition=spot", "--format=%D %t"
        wait_until(lambda: slurm(*states) == "2 idle", (folder / "log").read_text)
        yield


def cancel_every_job():
    """On the cluster above: what a failed test left must not hold the nodes."""
    if jobs := slurm("squeue", "--noheader", "--format=%F").split():
        slurm("scancel", *set(jobs))
    wait_until(lambda: not slurm("squeue", "--noheader"))
