"""The bytes of a plan's images, read from the input again. They must still have their hash."""

import contextlib
import functools
import itertools
import os
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Generator, Sequence
from pathlib import Path

import pyarrow as pa

from hsdump.common.commit import storage_errors
from hsdump.common.errors import UsageError, first_line
from hsdump.prepare.images.bytes import image_hash, is_url, name_of, read_file, read_inline
from hsdump.prepare.images.row_finder import RowFinder
from hsdump.prepare.rows.conversation import Chat, RowError, bad_image
from hsdump.prepare.rows.files import file_stamp
from hsdump.prepare.rows.options import InputOptions
from hsdump.prepare.rows.records import Payload, Record
from hsdump.prepare.rows.rows import known_columns, parse_row
from hsdump.store.dump.command import may_fetch_images
from hsdump.store.dump.image_places import ImagePlace, find_places
from hsdump.store.dump.plan import Plan
from hsdump.store.states.images import Image

_OPEN_FILES = 64
_MOVED = "restore it, or run again with --input-file and --image-root where they are now"


class PlannedImages:
    """Some conversations' images. Threads can share it.

    Those that rows hold are copied to a nameless file in $TMPDIR, in one pass over each input.
    """

    def __init__(self, plan: Plan, images: Sequence[Image]) -> None:
        self._root = plan.root
        self._places = find_places(plan.image_tables, (image.hash for image in images))
        self._held: dict[str, slice | str | RowError] = {}  # bytes of the spool, a URL, or why not
        by_file: dict[str, dict[str, ImagePlace]] = defaultdict(dict)
        for digest, place in self._places.items():
            if not place.path:
                by_file[place.file][digest] = place
        if by_file:
            with storage_errors(Path(tempfile.gettempdir())):
                self._spool = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._spool.close)
                for places in by_file.values():
                    self._held |= self._from_rows(places)
                self._spool.flush()

    def __call__(self, image: Image) -> bytes:
        """Raises RowError."""
        place = self._places[image.hash]
        try:
            data = read_file(place.path) if place.path else self._read_held(self._held[image.hash])
            if image_hash(data) != image.hash:
                name = name_of(place.path) if place.path else f"image {place.number + 1}"
                raise bad_image(f"{name} has changed since it was planned; {_MOVED}")
        except RowError as error:
            raise bad_image(f"{place.file} row {place.row}: {error.detail}") from None
        return data

    def _read_held(self, held: slice | str | RowError) -> bytes:
        if isinstance(held, RowError):
            raise bad_image(held.detail)
        if isinstance(held, str):
            return read_inline(held, may_fetch=may_fetch_images(self._root))
        return os.pread(self._spool.fileno(), held.stop - held.start, held.start)

    def _from_rows(self, places: dict[str, ImagePlace]) -> dict[str, slice | str | RowError]:
        by_row: dict[int, list[str]] = defaultdict(list)
        for digest, place in places.items():
            by_row[place.row].append(digest)
        held: dict[str, slice | str | RowError] = {}
        with contextlib.closing(_payloads(place, sorted(by_row))) as payloads:
            for row, payload in zip(sorted(by_row), payloads, strict=False):
                held |= {digest: self._hold(payload, places[digest]) for digest in by_row[row]}
        return held

    def _hold(self, payload: Payload, place: ImagePlace) -> slice | str | RowError:
        try:
            chat = parse_row(Record(place.row, payload).load(), _options(place), takes_images=True)
            if not isinstance(chat, Chat) or place.number >= len(chat.image_sources):
                raise bad_image(f"the row has changed since it was planned; {_MOVED}")
            if isinstance(source := chat.image_sources[place.number], str) and is_url(source):
                return source
            start = self._spool.tell()
            return slice(start, start + self._spool.write(read_inline(source, may_fetch=False)))
        except RowError as error:
            return error


def _options(place: ImagePlace) -> InputOptions:
    return InputOptions.pick(place.columns | {"input_file": place.file})


def _payloads(place: ImagePlace, rows: Sequence[int]) -> Generator[Payload, None, None]:
    """Those rows of the place's file, and then without end why there are no more."""
    cause, path = "it has become shorter", Path(place.file)
    try:
        yield from _finder(path, file_stamp(path), known_columns(_options(place))).payloads(rows)
    except (OSError, ValueError, UsageError, pa.ArrowException) as error:
        cause = first_line(error)
    yield from itertools.repeat(bad_image(f"the row cannot be read again ({cause}); {_MOVED}"))


@functools.lru_cache(_OPEN_FILES)
def _finder(path: Path, stamp: str, columns: frozenset[str]) -> RowFinder:
    return RowFinder(path, columns)


os.register_at_fork(after_in_child=_finder.cache_clear)  # a loader's workers must share no offset
