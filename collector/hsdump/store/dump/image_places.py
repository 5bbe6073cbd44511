"""images.sqlite in a plan part: where each image lies in the input, by the image's hash.

Each part lists all the images of its input, so the newest part knows if one has moved.
A wrong place cannot give a wrong image, since the bytes are checked against the hash.
"""

import contextlib
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from hsdump.common.errors import RESTORE, DamagedError, StorageError


class ImagePlace(NamedTuple):
    file: str  # of the first row that has it
    row: int
    number: int  # among that row's images
    path: str | None  # its own file; None if the row holds it, or a URL, which may hold a key
    columns: dict[str, str]  # the flags with which the row is read


class PlaceWriter:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._run = connection.execute
        self._run("PRAGMA journal_mode=OFF")
        self._run("CREATE TABLE images (hash TEXT UNIQUE, file, row, number, path, columns)")
        self.is_used = False

    def add(self, image_hash: str, place: ImagePlace) -> int:
        """Record an image's first place. Return its number among the input's distinct images."""
        file, row, number, path, columns = place
        values = os.fsencode(file), row, number, path and os.fsencode(path), json.dumps(columns)
        self._run("INSERT OR IGNORE INTO images VALUES (?, ?, ?, ?, ?, ?)", (image_hash, *values))
        self.is_used = True
        return int(self._run("SELECT rowid FROM images WHERE hash=?", [image_hash]).fetchone()[0])


@contextlib.contextmanager
def writing_places(path: Path) -> Iterator[PlaceWriter]:
    """Create the table at `path`. No file is left if no image is added."""
    try:
        with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?nolock=1", uri=True)) as table:
            writer = PlaceWriter(table)
            yield writer
            table.commit()
    except sqlite3.OperationalError as error:
        raise StorageError(f"cannot write {path}: {error}") from None
    if not writer.is_used:
        path.unlink()


def find_places(tables: Iterable[Path], hashes: Iterable[str]) -> dict[str, ImagePlace]:
    """Look up each image in the first table that has it. A missing one is a DamagedError."""
    places, missing = {}, set(hashes)
    select = "SELECT file, row, number, path, columns FROM images WHERE hash=?"
    for table in tables:
        with _reading(table) as connection:
            for wanted in missing:
                for file, row, number, path, columns in connection.execute(select, [wanted]):
                    own = path and os.fsdecode(path)
                    places[wanted] = ImagePlace(
                        os.fsdecode(file), row, number, own, json.loads(columns)
                    )
        missing -= places.keys()
        if not missing:
            return places
    if missing:
        raise DamagedError(f"the plan has no place for the image {min(missing)}: {RESTORE}")
    return places


def check_places(table: Path) -> None:
    with _reading(table) as connection:
        if (found := connection.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
            raise ValueError(found)
        connection.execute("SELECT 1 FROM images LIMIT 1")


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        uri = f"{path.as_uri()}?mode=ro&immutable=1"
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as connection:
            yield connection
    except (sqlite3.Error, ValueError, TypeError) as error:
        raise DamagedError(f"{path} is missing or damaged ({error}): {RESTORE}") from None
