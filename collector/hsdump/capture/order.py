"""An order: all that a writer needs to store some of a unit's conversations."""

from functools import cached_property
from pathlib import Path, PurePath
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from hsdump.config import Dtype, Format
from hsdump.states.conversation import Conversation
from hsdump.states.layout import Layout, make_layout, resolve_format
from hsdump.states.norm import FinalNorm


class Order(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    root: Path
    files: list[str]  # under root: one shard, or a file per conversation
    format: Format
    layers: tuple[int, ...]
    final_state: bool
    dtype: Dtype
    hidden_size: int
    norm: FinalNorm | None = None  # without it, a shard stores the last state twice
    share_prefixes: bool = False
    conversations: list[Conversation] = Field(min_length=1)

    @cached_property
    def layout(self) -> Layout:
        shape = self.layers, self.final_state, self.dtype, self.hidden_size
        return make_layout(self.format, *shape, norm_is_derivable=self.norm is not None)

    @property
    def num_tokens(self) -> int:
        return sum(map(len, self.conversations))

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if len(self.files) != (1 if self.format == "shards" else len(self.conversations)):
            raise ValueError("the number of files does not fit the format")
        paths = map(PurePath, self.files)
        if not self.root.is_absolute() or any(p.is_absolute() or ".." in p.parts for p in paths):
            raise ValueError("files must lie under an absolute root")
        if any(not len(c) or len(c) != len(c.loss_mask) for c in self.conversations):
            raise ValueError("each conversation needs tokens and a mask of the same length")
        if self.share_prefixes and self.format != "shards":
            raise ValueError("only shards can share prefixes")
        if not self.layout.slots:
            raise ValueError("no state is asked for")
        resolve_format(self.format, self.layers, self.final_state, self.dtype)
        return self
