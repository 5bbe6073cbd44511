"""What a dump holds, where it goes, and which part of it a process takes."""

from typing import Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from hsdump.common.errors import UsageError
from hsdump.common.layers import Layers, resolve_layers
from hsdump.common.options import Options, OutputPath, Size
from hsdump.store.codecs import CodecName
from hsdump.store.formats import FormatName
from hsdump.store.formats.shards import Shards


class OutputOptions(Options):
    help_group = "What is stored"

    output_dir: OutputPath
    """The dump's folder. Given alone, it resumes with its own settings and inputs."""
    ignore_free_space: bool = False
    """Start even when the dump seems not to fit."""


class StateOptions(Options):
    help_group = "What is stored"

    layers: Layers = "eagle3"
    """eagle3, dflash, final or ids, joined by commas. Layer k is the state after k blocks."""
    no_final_state: bool = False
    """Keep only --layers, and skip the blocks after the last of them."""

    def layer_ids(self, num_layers: int) -> tuple[int, ...]:
        layers = resolve_layers(self.layers, num_layers)
        if self.no_final_state and not layers:
            raise UsageError("--layers final with --no-final-state leaves nothing to dump")
        return layers


class StorageOptions(Options):
    help_group = "What is stored"

    format: FormatName = Shards.name
    """hsdump's shards, or one trainer's own files."""
    dtype: CodecName | None = None
    """How the states are stored. Default: the model's type."""
    window: PositiveInt | None = None
    """Store only the trained tokens, and what a drafter with this window reads before them."""
    shard_size: Size = "2GiB"  # type: ignore[assignment]
    """The states in a unit: the most work that a kill can lose, per unit in flight."""
    no_shared_prefixes: bool = False
    """Compute and store each conversation in full, also in shards."""


class ShareOptions(Options):
    help_group = "Several machines"

    num_shards: PositiveInt = 1
    """Split the work into this many shares."""
    shard_id_begin: NonNegativeInt = 0
    """The first share that this process takes."""
    shard_id_step: PositiveInt = 1
    """It takes every Nth share from there."""

    @property
    def shard_ids(self) -> range:
        return range(self.shard_id_begin, self.num_shards, self.shard_id_step)

    def takes(self, unit: int) -> bool:
        """Whether this process dumps the unit. Only its number decides, so workers agree."""
        return unit % self.num_shards in self.shard_ids

    @model_validator(mode="after")
    def _has_a_share(self) -> Self:
        if not self.shard_ids:
            raise ValueError("--shard-id-begin must be below --num-shards")
        return self
