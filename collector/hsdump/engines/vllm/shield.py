"""Runs vLLM so that it ignores SIGTERM: `python shield.py MODULE ARGUMENTS...`.

To cancel or pre-empt a job, Slurm sends SIGTERM to each of its processes, and vLLM would abort
the requests that --grace is meant to finish. hsdump stops such a server with SIGINT, which vLLM
treats alike, and the guard kills it if hsdump is gone.

Processes that vLLM forks inherit the patches, and those that it spawns import this file again.
"""

import os
import runpy
import signal
import sys
from typing import Any

_set_handler, _kill = signal.signal, os.kill


def _set_any_other_handler(number: int, handler: Any) -> Any:
    return signal.SIG_IGN if number == signal.SIGTERM else _set_handler(number, handler)


def _kill_with_sigint(pid: int, number: int) -> None:
    """Send SIGINT in place of SIGTERM, with which vLLM stops its own processes."""
    _kill(pid, signal.SIGINT if number == signal.SIGTERM else number)


if __name__ in ("__main__", "__mp_main__"):
    _set_handler(signal.SIGTERM, signal.SIG_IGN)
    _set_handler(signal.SIGINT, signal.default_int_handler)  # a script's background jobs ignore it
    signal.signal, os.kill = _set_any_other_handler, _kill_with_sigint  # type: ignore[assignment]

if __name__ == "__main__":
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__")
