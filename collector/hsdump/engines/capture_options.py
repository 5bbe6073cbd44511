"""The options for what an engine captures, and for how a client reaches a server's plugin."""

import re
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from hsdump.common.options import Options, Size
from hsdump.store.dump.options import StateOptions

MIN_HOST_BUFFER = 1 << 20


class CaptureOptions(StateOptions):
    help_group = "Engines"

    host_buffer: Annotated[Size, Field(ge=MIN_HOST_BUFFER)] = "2GiB"  # type: ignore[assignment]
    """Host memory, per engine, for states on their way to the disk."""


class ChannelOptions(Options):
    help_group = "Engines"

    channel_dir: Path | None = None
    """A private folder that client and server share. Default: one under /tmp."""
    meta_channel_id: str | None = None
    """A name that keeps several servers' meta files apart."""

    @model_validator(mode="after")
    def _id_is_a_plain_name(self) -> Self:
        if self.meta_channel_id and not re.fullmatch(r"\w[\w.-]{0,99}", self.meta_channel_id):
            raise ValueError("--meta-channel-id takes letters, digits, '.', '_' and '-'")
        return self
