"""Leads a server's process group, and kills the group when hsdump exits, even by SIGKILL.

Run as a script: it imports nothing of the package, so that it starts at once.
"""

import os
import shutil
import signal
import sys

if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    sys.stdin.read()  # ends when the kernel closes the parent's end of the pipe
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    os.killpg(0, signal.SIGKILL)
