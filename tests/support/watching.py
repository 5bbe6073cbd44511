"""Watching what another process is doing. Whatever it has made can be gone at the next look."""

import contextlib
import os
import time
from pathlib import Path

import psutil

WAIT_SECONDS = 600


def wait_until(condition, explain=lambda: "timed out", every=0.05, seconds=WAIT_SECONDS):
    """Return what the condition found: asking again could give something else."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(every)
    return found


def file_stats(root):
    """The status of each file at any depth. `Path.rglob` fails on a folder that goes meanwhile."""
    stats = {}
    for folder, _, names in os.walk(root):
        for path in (Path(folder, name) for name in names):
            with contextlib.suppress(FileNotFoundError):
                stats[path] = path.stat()
    return stats


def snapshot(root, *patterns):
    """What tells whether a file was written again: of all files, or of those that match."""
    return {
        path: (stat.st_ino, stat.st_mtime_ns)
        for path, stat in file_stats(root).items()
        if not patterns or any(map(path.relative_to(root).match, patterns))
    }


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill_all(processes):
    """The death of one can end another before its turn."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
