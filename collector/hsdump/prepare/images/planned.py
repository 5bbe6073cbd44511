"""Reading a plan's images from the input again, and checking that they have not changed."""

import contextlib
import functools
import itertools
import os
import tempfile
import threading
import weakref
from array import array
from collections import defaultdict
from collections.abc import Collection, Generator, Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from hsdump.common.commit import storage_errors
from hsdump.common.errors import UsageError, first_line
from hsdump.common.outages import raise_if_outage
from hsdump.prepare.images.bytes import image_hash, is_url, name_of, read_file, read_inline
from hsdump.prepare.rows.conversation import RowError, Text, bad_image
from hsdump.prepare.rows.files import arrow_rows_at, file_rows, file_stamp
from hsdump.prepare.rows.options import InputOptions
from hsdump.prepare.rows.records import MAX_ROW_CHARS, Payload, Record
from hsdump.prepare.rows.rows import known_columns, parse_row
from hsdump.store.dump.command import may_fetch_images
from hsdump.store.dump.image_places import ImagePlace, find_places
from hsdump.store.dump.plan import Plan
from hsdump.store.states.conversation import Image

_MAX_CACHED_FINDERS = 64
_REMEDY = "restore it, or run again with --input-file and --image-root where they are now"

# An image that a row holds: its bytes in the spool file, its URL, or why it cannot be read.
_RowImage = slice | str | RowError


class RowFinder:
    """Reads chosen rows of one input file. Threads can share it.

    Parquet, Arrow and plain JSON Lines are read at the row's offset. Any other file is read forward
    from the last row that was asked for, or else from its start.
    """

    def __init__(self, path: Path, columns: Collection[str]) -> None:
        self._path, self._columns = path, columns
        self._lock = threading.Lock()
        self._line_ends = array("q", [0])  # entry n + 1 is the offset at which row n ends
        self._has_more_lines = True
        self._stream: Iterator[Payload] | None = None
        self._next_row = 0

    def payloads(self, rows: Sequence[int]) -> Iterator[Payload]:
        """Yield these ascending rows, or fewer if the file ends early."""
        found = arrow_rows_at(self._path, rows)
        if found is not None:
            yield from found
            return
        with self._lock:
            for row in rows:
                payload = self._seek_line(row) or self._read_forward(row)
                if payload is None:
                    return
                yield payload

    def _seek_line(self, row: int) -> str | None:
        """Return a row's line, or None if any line up to it does not look like one JSON object."""
        ends = self._line_ends
        with self._path.open("rb") as file:
            file.seek(ends[-1])
            while self._has_more_lines and len(ends) <= row + 1:
                line = file.readline(MAX_ROW_CHARS)
                text = line.strip()
                if text.startswith(b"{") and text.endswith(b"}") and b"\r" not in text:
                    ends.append(file.tell())
                elif text or not line:
                    self._has_more_lines = False
            if len(ends) <= row + 1:
                return None
            file.seek(ends[row])
            return file.read(ends[row + 1] - ends[row]).decode(errors="surrogateescape")

    def _read_forward(self, row: int) -> Payload | None:
        stream, self._stream = self._stream, None  # one that has raised is not used again
        if stream is None or row < self._next_row:
            stream, self._next_row = file_rows(self._path, self._columns), 0
        payload = next(itertools.islice(stream, row - self._next_row, None), None)
        self._stream, self._next_row = stream, row + 1
        return payload


class PlannedImages:
    """Called with one of the given images, it returns the image's bytes. Threads can share it.

    Images that are stored inside rows are first copied to a spool file in $TMPDIR, in one pass over
    each input.
    """

    def __init__(self, plan: Plan, images: Sequence[Image]) -> None:
        self._root = plan.root
        self._places = find_places(plan.image_tables, (image.hash for image in images))
        self._row_images: dict[str, _RowImage] = {}  # by hash
        by_file: dict[str, dict[str, ImagePlace]] = defaultdict(dict)
        for digest, place in self._places.items():
            if not place.path:
                by_file[place.file][digest] = place
        if by_file:
            with storage_errors(Path(tempfile.gettempdir())):
                self._spool = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._spool.close)
                for places in by_file.values():
                    self._row_images |= self._from_rows(places)
                self._spool.flush()

    def __call__(self, image: Image) -> bytes:
        """Return an image's bytes. Raises RowError if it is gone or has changed."""
        place = self._places[image.hash]
        try:
            data = read_file(place.path) if place.path else self._read_row_image(image.hash)
            if image_hash(data) != image.hash:
                name = name_of(place.path) if place.path else f"image {place.number + 1}"
                raise bad_image(f"{name} has changed since it was planned; {_REMEDY}")
        except RowError as error:
            raise bad_image(f"{place.file} row {place.row}: {error.detail}") from None
        return data

    def _read_row_image(self, digest: str) -> bytes:
        found = self._row_images[digest]
        if isinstance(found, RowError):
            raise bad_image(found.detail)
        if isinstance(found, str):
            return read_inline(found, may_fetch=may_fetch_images(self._root))
        return os.pread(self._spool.fileno(), found.stop - found.start, found.start)

    def _from_rows(self, places: dict[str, ImagePlace]) -> dict[str, _RowImage]:
        """Spool these images, which are all in one file, and return them by hash."""
        by_row: dict[int, list[str]] = defaultdict(list)
        for digest, place in places.items():
            by_row[place.row].append(digest)
        images: dict[str, _RowImage] = {}
        with contextlib.closing(_payloads(place, sorted(by_row))) as payloads:
            for row, payload in zip(sorted(by_row), payloads, strict=False):
                for digest in by_row[row]:
                    images[digest] = self._spool_image(payload, places[digest])
        return images

    def _spool_image(self, payload: Payload, place: ImagePlace) -> _RowImage:
        try:
            chat = parse_row(Record(place.row, payload).load(), _options(place), takes_images=True)
            if isinstance(chat, Text) or place.number >= len(chat.image_sources):
                raise bad_image(f"the row has changed since it was planned; {_REMEDY}")
            source = chat.image_sources[place.number]
            if isinstance(source, str) and is_url(source):
                return source
            start = self._spool.tell()
            return slice(start, start + self._spool.write(read_inline(source, may_fetch=False)))
        except RowError as error:
            return error


def _options(place: ImagePlace) -> InputOptions:
    return InputOptions.pick(place.columns | {"input_file": place.file})


def _payloads(place: ImagePlace, rows: Sequence[int]) -> Generator[Payload, None, None]:
    """Yield these rows of the place's file, and a RowError for each that cannot be read."""
    cause, path = "it has become shorter", Path(place.file)
    try:
        yield from _finder(path, file_stamp(path), known_columns(_options(place))).payloads(rows)
    except (OSError, ValueError, UsageError, pa.ArrowException) as error:
        raise_if_outage(error, path)
        cause = first_line(error)
    yield from itertools.repeat(bad_image(f"the row cannot be read again ({cause}); {_REMEDY}"))


@functools.lru_cache(_MAX_CACHED_FINDERS)
def _finder(path: Path, stamp: str, columns: frozenset[str]) -> RowFinder:
    return RowFinder(path, columns)


os.register_at_fork(after_in_child=_finder.cache_clear)  # a loader's workers must share no offset
