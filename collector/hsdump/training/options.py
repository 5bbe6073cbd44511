"""The settings of `hsdump train`."""

from pathlib import Path

from pydantic import PositiveFloat

from hsdump.common.options import Options
from hsdump.training.trainers import RunnableTrainerName


class TrainConfig(Options):
    first_flags = ("feed", "dry_run")

    trainer: RunnableTrainerName
    """speculators, modelopt or specforge."""
    dump: Path
    """A dump or a view."""
    feed: str | None = None
    """The URL of an `hsdump feed`, which gives what is planned but not dumped."""
    dry_run: bool = False
    """Print the trainer's arguments, and write nothing. The trainer need not be installed."""
    feed_timeout: PositiveFloat | None = None
    """Seconds that a feed which went away gets to come back. Default: half an hour."""
    script: Path = Path()
    """ModelOpt's main.py, its folder, or its repository."""
    trainer_args: list[str] = []
    """The trainer's own flags."""
