"""The settings of `select`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, Field, PositiveInt

from hsdump.common.options import Names, Options, OutputPath, PathLike, as_list


class SelectConfig(Options):
    """The flags of `hsdump select`, with underscores."""

    help_group = "What is chosen"

    dumps: Annotated[list[Path], BeforeValidator(as_list), Field(min_length=1)]
    """A dump or a view. Only its plan is read, so it need not be finished."""
    output_dir: OutputPath
    """The view's folder."""
    source: Names = []
    """Keep only the inputs whose name, or its last part, matches this glob. Repeatable."""
    exclude_source: Names = []
    """Leave out the inputs that match this glob. Repeatable."""
    exclude_ids: Path | None = None
    """Leave out the conversations in this text file, which has an id on each line."""
    max_seq_len: PositiveInt | None = None
    """Leave out the conversations with more tokens."""
    sample: PositiveInt | None = None
    """Keep this many of the rest, at random."""
    holdout: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Write two views: validation/ with this fraction, and train/ with the others."""
    seed: int = 0
    """Decides --sample and --holdout."""

    if TYPE_CHECKING:  # a path may be given as text, so the fields' types are too narrow here

        def __init__(
            self, *, dumps: PathLike | Sequence[PathLike], output_dir: PathLike, **settings: Any
        ) -> None: ...
