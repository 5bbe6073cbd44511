"""An order tells a writer which conversations to store in which files. A receipt is its answer."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path, PurePath
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from hsdump.common.errors import OutageError, StorageError
from hsdump.common.wire import Int32Array
from hsdump.store.codecs import CodecName
from hsdump.store.containers.checksums import Stamp
from hsdump.store.formats import FORMATS, FormatName
from hsdump.store.formats.base import Format
from hsdump.store.formats.contents import Output
from hsdump.store.states.conversation import Conversation, GatherImages, ReadImage, contents_hash
from hsdump.store.states.layout import Layout, StateSpec
from hsdump.store.states.norm import FinalNorm

MISSING_ROWS = "missing_rows"  # the reason when the engine had cached tokens that an order needs
STORAGE, OUTAGE = "storage", "outage"  # the reasons when a file cannot be written, or not just now


class Fault(BaseModel):
    reason: str  # a short code
    detail: str

    def as_error(self) -> StorageError:
        """Give the error of a writer that could not store its files."""
        return OutageError(self.detail) if self.reason == OUTAGE else StorageError(self.detail)


class Receipt(BaseModel):
    """The outcome of an order. With neither `error` nor `faults`, all its files are committed."""

    error: Fault | None = None  # the order as a whole failed
    faults: dict[int, Fault] = {}  # single conversations that failed, by position in the order
    bytes: int = 0
    computed_tokens: int = 0


@dataclass(frozen=True, eq=False)
class Excerpt:
    whole: Conversation
    position_ids: Int32Array


class Order(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    root: Path
    files: list[str]  # under root: one shard, or a file per conversation
    format: FormatName
    layers: tuple[int, ...]
    final_state: bool
    dtype: CodecName
    hidden_size: int
    window: int | None = Field(None, gt=0, exclude_if=lambda window: window is None)
    norm: FinalNorm | None = None  # without it, a shard also stores the normed last state
    share_prefixes: bool = False
    settings_hash: str | None = Field(None, pattern="^[0-9a-f]{16}$")  # None: no stamps
    conversations: list[Conversation] = Field(min_length=1)
    gather_images: GatherImages | None = Field(None, exclude=True)  # stays with the client
    # For the feed, which keeps rows from one order to the next:
    first_token: int = Field(0, ge=0)  # the file begins here; the feed has the earlier rows
    cache_salt: str | None = Field(None, exclude=True)  # None: a fresh one for each attempt
    # For a dump's feed: the one conversation is made of these positions of a longer one.
    excerpt_of: Excerpt | None = Field(None, exclude=True)

    @classmethod
    def for_pass(
        cls,
        format: Format,
        unit: int,
        number: int,
        conversations: Sequence[Conversation],
        norm: FinalNorm | None,
        share_prefixes: bool,
        settings_hash: str | None = None,
    ) -> Self | None:
        """Order the files that a pass still lacks. Return None if all are written."""
        files, left = format.unwritten(unit, number, conversations)
        if not left:
            return None
        return cls(
            root=format.root,
            files=files,
            format=format.name,
            norm=norm if format.file_per_unit else None,
            share_prefixes=share_prefixes and format.file_per_unit,
            conversations=left,
            settings_hash=settings_hash,
            **asdict(format.spec),
        )

    @cached_property
    def layout(self) -> Layout:
        return FORMATS[self.format].layout(StateSpec.of(self), self.norm is not None)

    def outputs(self) -> list[Output]:
        """Describe each of `files`, in the same order."""
        format = FORMATS[self.format]
        tails = [conversation.tail(self.first_token) for conversation in self.conversations]
        return format.outputs(self.layout, tails, self.norm, self.share_prefixes, self.window)

    def stamp(self, positions: slice) -> str:
        """Make the stamp of the file with these conversations. It is empty without a hash."""
        if not self.settings_hash:
            return ""
        return str(Stamp(self.settings_hash, contents_hash(self.conversations[positions])))

    def image_reader(self) -> ReadImage | None:
        """Find the order's images, if it has any. This may block on reading the input."""
        images = [image for conversation in self.conversations for image in conversation.images]
        return self.gather_images(images) if images and self.gather_images else None

    @property
    def num_tokens(self) -> int:
        return sum(map(len, self.conversations))

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        format = FORMATS[self.format]
        if len(self.files) != (1 if format.file_per_unit else len(self.conversations)):
            raise ValueError("the number of files does not fit the format")
        paths = map(PurePath, self.files)
        if not self.root.is_absolute() or any(p.is_absolute() or ".." in p.parts for p in paths):
            raise ValueError("files must lie under an absolute root")
        if any(not len(c) or len(c) != len(c.loss_mask) for c in self.conversations):
            raise ValueError("each conversation needs tokens and a mask of the same length")
        if self.first_token and (self.conversations[1:] or self.first_token >= self.num_tokens):
            raise ValueError("only an order of one conversation can begin inside it")
        if self.window and not all(c.loss_mask.any() for c in self.conversations):
            raise ValueError("under a window, each conversation needs a trained token")
        if self.share_prefixes and not format.file_per_unit:
            raise ValueError("only conversations in one file can share prefixes")
        if not self.layout.slots:
            raise ValueError("no state is asked for")
        format.resolve(StateSpec.of(self))
        return self
