"""The conversations of a dump or a view. Opening reads the plans' tables, and no state."""

import dataclasses
import shlex
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from hsdump.common.dtypes import ELEMENTS
from hsdump.common.errors import DamagedError, HsdumpError
from hsdump.dataset.feed_client import FeedClient, FeedMatch
from hsdump.dataset.states import StateReader
from hsdump.prepare.images.planned import PlannedImages
from hsdump.prepare.rows.conversation import RowError
from hsdump.store.dump.plan import Plan, source_names
from hsdump.store.dump.view import Member, members_of
from hsdump.store.formats.base import Place
from hsdump.store.states.conversation import Conversation
from hsdump.store.states.stored import Encoded, Stored, find_rows, has_tokens
from hsdump.store.states.windows import kept_positions, smallest_window

FEED_TIMEOUT = 1800.0  # a large model takes that long to load


class DumpSource:
    """Reads the conversations of a dump or a view by position, from disk or from a feed."""

    def __init__(
        self,
        root: Path,
        *,
        members: Sequence[Member] | None = None,
        layers: Sequence[int] | None = None,
        feed: str | None = None,
        feed_timeout: float = FEED_TIMEOUT,
        only: Sequence[np.ndarray] | None = None,
    ) -> None:
        """`members` stand in for those of `root`, and `layers` picks some of the dump's.

        `only` repeats an earlier source's `indexes`.
        """
        members = members or members_of(root)
        self.root, self.settings = root.absolute(), members[0].dump.settings
        self.layers = self.settings.layers if layers is None else tuple(layers)
        self.feed = None
        if feed is not None:
            match = FeedMatch([member.dump for member in members], self.layers)
            self.feed = FeedClient(feed, feed_timeout, match)
        self._parts = [_MemberRows(member, self.feed) for member in members]
        for part, indexes in zip(self._parts, only or (), strict=False):
            part.indexes = indexes
        self._starts = np.cumsum([0, *map(len, self.indexes)])
        self.window = smallest_window(member.dump.settings.window for member in members)
        # Under a window, an item has fewer rows than its conversation has tokens.
        self.lengths = np.concatenate([p.lengths[p.indexes] for p in self._parts], dtype=np.int64)
        self.num_tokens = self.lengths
        if self.window:
            counts = [part.num_tokens[part.indexes] for part in self._parts]
            self.num_tokens = np.concatenate(counts, dtype=np.int64)
        self.num_planned = sum(part.num_planned for part in self._parts)

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def num_missing(self) -> int:
        """How many planned conversations are not dumped yet. With a feed, none is missing."""
        return self.num_planned - len(self)

    @property
    def indexes(self) -> list[np.ndarray]:
        """The plan indexes of the items, as one array for each dump."""
        return [part.indexes for part in self._parts]

    @cached_property
    def ids(self) -> list[str]:
        return [
            part.id_prefix + name
            for part in self._parts
            for name in part.ids.take(part.indexes).to_pylist()
        ]

    def members(self) -> list[tuple[Member, Plan]]:
        """Return each dump with the indexes of its items, and its plan."""
        return [(dataclasses.replace(p.member, indexes=p.indexes), p.plan) for p in self._parts]

    def token_hashes(self) -> np.ndarray:
        return np.concatenate([part.hashes[part.indexes] for part in self._parts])

    def source_names(self) -> pa.DictionaryArray:
        """Return the name of each item's input."""
        names = pa.chunked_array([part.sources.take(part.indexes) for part in self._parts])
        return names.unify_dictionaries().combine_chunks()

    def source(self, position: int) -> str:
        part, index = self._find(position)
        return str(part.sources[index].as_py())

    def unit(self, position: int) -> int:
        part, index = self._find(position)
        return int(part.units[index])

    def planned(self, position: int) -> tuple[Plan, Conversation]:
        part, index = self._find(position)
        return part.plan, part.planned(index)

    def conversations(self, wanted: np.ndarray | None = None) -> Iterator[tuple[int, Conversation]]:
        """Yield the position and tokens of all items, or of a mask's, in the plans' order."""
        wanted = np.ones(len(self), bool) if wanted is None else wanted
        for part, start in zip(self._parts, self._starts.tolist(), strict=False):
            own = np.flatnonzero(wanted[start : start + len(part.indexes)])
            positions = np.full(len(part.units), -1)
            positions[part.indexes[own]] = start + own
            for unit in np.unique(part.units[part.indexes[own]]).tolist():
                for conversation in part.plan.read_unit(unit):
                    if positions[conversation.index] >= 0:
                        yield int(positions[conversation.index]), conversation

    def describe(self, position: int) -> str:
        part, index = self._find(position)
        return f"conversation {part.id_prefix + part.ids[index].as_py()!r}"

    def remedy(self, position: int) -> str:
        root = shlex.quote(str(self._find(position)[0].plan.root))
        return f"Run `hsdump verify {root} --repair`, then the command that made it"

    def read(self, position: int, position_ids: np.ndarray | None = None) -> Stored:
        return self.read_encoded(position, position_ids).decoded()

    def read_encoded(
        self, position: int, position_ids: np.ndarray | None = None
    ) -> Stored | Encoded:
        """Read an item without decoding it. With `position_ids`, read only those tokens' states."""
        part, index = self._find(position)
        stored, layers = part.read(index, position_ids)
        if layers != self.layers:
            stored = stored.with_layers([layers.index(layer) for layer in self.layers])
        return dataclasses.replace(stored, id=f"{part.id_prefix}{stored.id}")

    def _find(self, position: int) -> tuple["_MemberRows", int]:
        number = int(self._starts.searchsorted(position, "right")) - 1
        part = self._parts[number]
        return part, int(part.indexes[position - self._starts[number]])


class _MemberRows:
    """One dump's items. It keeps arrays, since each forked worker would copy a list's pages."""

    def __init__(self, member: Member, feed: FeedClient | None) -> None:
        survey = member.dump.survey()
        self._reader, self._feed, self._dumped = StateReader(member.dump), feed, survey.dumped
        self.member, self.plan, self.hashes = member, survey.plan, survey.plan.token_hashes()
        catalog = self.plan.catalog(["id", "num_tokens"])
        self.ids, self.num_tokens = catalog["id"].combine_chunks(), catalog["num_tokens"].to_numpy()
        self.window = member.dump.settings.window
        self.lengths = self.plan.num_kept() if self.window else self.num_tokens
        self.id_prefix, self.units = member.id_prefix, survey.units
        self._pass_numbers = survey.pass_numbers
        self.sources = source_names(self.plan)
        self.indexes = member.indexes_in(self.plan)
        self.num_planned = len(self.indexes)
        if not feed:  # lost ones stay, so that reading them raises
            self.indexes = self.indexes[(survey.dumped | survey.lost)[self.indexes]]

    def read(
        self, index: int, position_ids: np.ndarray | None
    ) -> tuple[Stored | Encoded, tuple[int, ...]]:
        """Return a conversation's states, and the layers that they hold."""
        if self._feed and not self._dumped[index]:
            return self._fetch(self._feed, index, position_ids)
        return self._load(index, position_ids), self._reader.dump.settings.layers

    def planned(self, index: int) -> Conversation:
        return self.plan.read_conversation(int(self.units[index]), index)

    def _load(self, index: int, position_ids: np.ndarray | None) -> Stored | Encoded:
        unit, name = int(self.units[index]), self.ids[index].as_py()
        if not self._reader.dump.format.holds_masks:
            return self._reader.read_planned(unit, self.planned(index), position_ids)
        place = Place(unit, index, name, int(self._pass_numbers[index]))
        stored = self._reader.read(place, position_ids)
        planned_hash = self.hashes[index].tobytes()
        fits = partial(has_tokens, stored.input_ids, stored.loss_mask)
        # Only a conversation with images needs the plan's file, since its hash covers them.
        if not fits((), planned_hash) and not (
            self.plan.images and fits(self.planned(index).images, planned_hash)
        ):
            raise DamagedError(
                f"{stored.path} differs from the plan in the ids or mask of {name!r}"
            )
        return stored

    def _fetch(
        self, feed: FeedClient, index: int, position_ids: np.ndarray | None
    ) -> tuple[Encoded, tuple[int, ...]]:
        planned = self.planned(index)
        held = kept_positions(planned.loss_mask, self.window)  # as if the item were on the disk
        if position_ids is not None:
            held = held[find_rows(self.plan.root, held, position_ids)]
        try:
            stored, layers = feed.states(planned, held, partial(PlannedImages, self.plan))
        except RowError as error:
            raise HsdumpError(f"conversation {planned.id!r}: {error.detail}") from None
        except HsdumpError as error:
            raise type(error)(f"conversation {planned.id!r}: {error}") from None
        # Match the type of items from the disk, which may be in the same batch.
        dtype = ELEMENTS[self._reader.dump.settings.spec.codec.decoded].dtype
        mask = torch.from_numpy(planned.loss_mask)
        return dataclasses.replace(stored, id=planned.id, loss_mask=mask, convert_to=dtype), layers
