"""The settings of `export` and `vocab`."""

from pathlib import Path
from typing import Literal

from pydantic import PositiveInt

from hsdump.config import Dtype, Format, Layers, ShareOptions
from hsdump.core.options import Options

VocabFormat = Literal["modelopt", "speculators", "specforge"]


class ExportConfig(ShareOptions):
    """The flags of `hsdump export`, with underscores."""

    dump: Path
    """The dump to read. It may still be growing."""
    output_dir: Path
    """The folder of the new dump."""
    format: Format
    """The trainer to write for."""
    layers: Layers | None = None
    """Keep only these, numbered as for `run`. Default: all that the format can hold."""
    no_final_state: bool = False
    """Leave the final state out."""
    dtype: Dtype | None = None
    """How the states are stored. Default: as in the dump, or bf16 where fp8 cannot be read."""
    workers: PositiveInt = 8
    """Units that are rewritten at once."""
    ignore_free_space: bool = False
    """Start even when the export seems not to fit."""


class VocabConfig(Options):
    """The flags of `hsdump vocab`, with underscores."""

    dump: Path
    """The dump. Only its plan is read."""
    size: PositiveInt
    """Tokens in the draft vocabulary."""
    format: VocabFormat | None = None
    """The trainer to write for. Default: the dump's format."""
    output_dir: Path | None = None
    """Where the files go. Default: a speculators dump's own folder, else its vocab/."""
