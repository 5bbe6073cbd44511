"""Rows' ids: making one from a row's content, and a table on disk of those that are taken."""

import contextlib
import errno
import json
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

_ID_BYTES = 12
_CACHE_KIB = 32 * 1024


class Holder(NamedTuple):
    """Who has an id."""

    source: int | None  # the first row with it in this input, if there was one yet
    row: int | None
    planned_index: int | None  # its conversation in an earlier part, if any
    digest: bytes | None  # a hash by which that conversation is recognised


@contextlib.contextmanager
def database(path: Path | None = None) -> Iterator[sqlite3.Connection]:
    """A scratch file, by default in $TMPDIR, so that memory does not grow with the input.

    It has no journal, no syncs, and no locks for NFS to refuse.
    """
    try:
        uri = f"{path.as_uri()}?nolock=1" if path else ""
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as connection:
            for pragma in ("journal_mode=OFF", "synchronous=OFF"):
                connection.execute(f"PRAGMA {pragma}")
            if path:  # only the planner needs a large cache
                connection.execute(f"PRAGMA cache_size=-{_CACHE_KIB}")
            yield connection
    except sqlite3.OperationalError as error:
        number = errno.ENOSPC if error.sqlite_errorcode == sqlite3.SQLITE_FULL else errno.EIO
        message = str(error) if path else f"cannot keep the ids in $TMPDIR: {error}"
        raise OSError(number, message) from error
    finally:
        if path:
            path.unlink(missing_ok=True)


class Ids:
    """The ids of the rows read so far."""

    def __init__(
        self,
        connection: sqlite3.Connection,
        planned: Iterable[tuple[str, int, bytes]] = (),
        table: str = "ids",
    ) -> None:
        """`planned` has the id, index and digest of each conversation of a plan."""
        self._run, self._table = connection.cursor().execute, table
        self._run(
            f"CREATE TABLE {table} (key PRIMARY KEY, source, row, planned_index, digest, "
            "repeats) WITHOUT ROWID"
        )
        connection.executemany(
            f"INSERT OR IGNORE INTO {table} VALUES (?, NULL, NULL, ?, ?, 0)",
            ((_key(name), index, digest) for name, index, digest in planned),
        )

    def take(self, name: str, source: int, row: int) -> Holder | None:
        """Give the id to this row, unless an earlier row has it. Return who had it before."""
        key = _key(name)
        insert = f"INSERT OR IGNORE INTO {self._table} VALUES (?, ?, ?, NULL, NULL, 0)"
        if self._run(insert, (key, source, row)).rowcount:
            return None
        if (holder := self.holder(name)) and holder.row is None:
            self._run(f"UPDATE {self._table} SET source=?, row=? WHERE key=?", (source, row, key))
        return holder

    def holder(self, name: str) -> Holder | None:
        select = f"SELECT source, row, planned_index, digest FROM {self._table} WHERE key=?"
        found = self._run(select, (_key(name),)).fetchone()
        return Holder(*found) if found else None

    def take_numbered(
        self, stem: str, source: int, row: int, first_number: int = 1
    ) -> tuple[str, Holder | None]:
        """Take the first of `stem`, `stem-1`, `stem-2`... that no earlier row has."""
        name, key = stem, (_key(stem),)
        while (holder := self.take(name, source, row)) and holder.row is not None:
            self._run(f"UPDATE {self._table} SET repeats=repeats+1 WHERE key=?", key)
            (repeats,) = self._run(f"SELECT repeats FROM {self._table} WHERE key=?", key).fetchone()
            name = f"{stem}-{first_number + repeats - 1}"
        return name, holder


def _key(name: str) -> bytes:
    return xxhash.xxh3_128_digest(name.encode())


def content_hash(content: Any, *, sort_keys: bool = True) -> bytes:
    return xxhash.xxh3_128_digest(json.dumps(content, sort_keys=sort_keys, default=str).encode())


def content_id(digest: bytes) -> str:
    """For a row without an id. It is the same in any file and at any position."""
    return digest[:_ID_BYTES].hex()
