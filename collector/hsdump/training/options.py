"""The settings of `hsdump train`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, PositiveFloat, PositiveInt

from hsdump.common.options import Options, PathLike
from hsdump.training.trainers import RunnableTrainerName

DEFAULT_HOLDOUT = 0.05


class TrainConfig(Options):
    """The flags of `hsdump train`, with underscores."""

    first_flags = ("feed", "dry_run")

    trainer: RunnableTrainerName
    """speculators, modelopt or specforge."""
    dump: Path
    """A dump, a view, or the folder of a holdout."""
    feed: str | None = None
    """The URL of an `hsdump feed`, which gives what is planned but not dumped."""
    dry_run: bool = False
    """Print the trainer's arguments, and write nothing. The trainer need not be installed."""
    holdout: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The fraction to validate on, unless the folder is a holdout. Default: 0.05."""
    window: PositiveInt | None = None
    """Train on windows of this many tokens, even if the drafter looks back further."""
    allow_partial: bool = False
    """Train on what an unfinished dump has so far."""
    servable_only: bool = False
    """Train no further, and write servable/ from the checkpoints of a run that was stopped."""
    skip_proofs: bool = False
    """Train even if the teacher is not that of the model that made the dump."""
    feed_timeout: PositiveFloat | None = None
    """Seconds that a feed which went away gets to come back. Default: half an hour."""
    script: Path = Path()
    """ModelOpt's main.py, its folder, or its repository. Default: the current folder."""
    trainer_args: list[str] = []
    """The trainer's own flags."""

    if TYPE_CHECKING:  # a path may be given as text, so the fields' types are too narrow here

        def __init__(self, *, trainer: str, dump: PathLike, **settings: Any) -> None: ...
