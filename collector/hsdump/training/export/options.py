"""The settings of `export` and `vocab`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import PositiveInt

from hsdump.common.layers import Layers
from hsdump.common.options import Options, OutputPath, PathLike
from hsdump.store.codecs import CodecName
from hsdump.store.dump.options import ShareOptions
from hsdump.store.formats import FormatName
from hsdump.training.trainers import VocabTrainerName


class ExportConfig(ShareOptions):
    """The flags of `hsdump export`, with underscores."""

    dump: Path
    """The dump or view to read. It may still be growing."""
    output_dir: OutputPath
    """The folder of the new dump."""
    format: FormatName
    """The trainer to write for."""
    layers: Layers | None = None
    """Keep only these, numbered as for `run`. Default: all that the format can hold."""
    no_final_state: bool = False
    """Leave the final state out."""
    dtype: CodecName | None = None
    """How the states are stored. Default: the dump's, if it has one type that fits; else bf16."""
    window: PositiveInt | None = None
    """Keep only the trained tokens, and what a drafter with this window reads before them."""
    workers: PositiveInt = 8
    """Units that are rewritten at once."""
    ignore_free_space: bool = False
    """Start even when the export seems not to fit."""

    if TYPE_CHECKING:  # a path may be given as text, so the fields' types are too narrow here

        def __init__(
            self, *, dump: PathLike, output_dir: PathLike, format: str, **settings: Any
        ) -> None: ...


class VocabConfig(Options):
    """The flags of `hsdump vocab`, with underscores."""

    dump: Path
    """A dump or a view. Only its plan is read."""
    size: PositiveInt
    """Tokens in the draft vocabulary."""
    format: VocabTrainerName | None = None
    """The trainer to write for. Default: the dump's format."""
    output_dir: OutputPath | None = None
    """Where the files go. Default: a speculators dump's own folder, else its vocab/."""
    replace: bool = False
    """Replace a vocabulary of this size that has other tokens. Its checkpoints cannot resume."""

    if TYPE_CHECKING:  # a path may be given as text, so the fields' types are too narrow here

        def __init__(self, *, dump: PathLike, size: int, **settings: Any) -> None: ...
