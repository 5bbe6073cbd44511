"""The module that batch scripts run. Those of earlier releases name it too, so it stays here."""

import sys

from hsdump.jobs.launchers.slurm_task import main

if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
