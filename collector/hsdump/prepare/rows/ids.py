"""Hashes and ids that are made from a row's content, and a table on disk of the ids in use."""

import contextlib
import errno
import json
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from hsdump.prepare.rows.conversation import Chat, Parsed, Text, Tokens

_ID_BYTES = 12
_CACHE_KIB = 32 * 1024


def content_hash(content: Any, *, sort_keys: bool = True) -> bytes:
    return xxhash.xxh3_128_digest(json.dumps(content, sort_keys=sort_keys, default=str).encode())


def content_id(digest: bytes) -> str:
    """Turn a hash of a row's content into an id."""
    return digest[:_ID_BYTES].hex()


def hash_row(own_id: str | None, parsed: Parsed) -> bytes:
    """Hash a row's id and content, however the row was saved.

    The order of keys counts only in a chat with tools, because templates print tools as JSON.
    """
    if isinstance(parsed, Chat):
        return content_hash(_chat_content(own_id, parsed), sort_keys=not parsed.has_tools)
    if isinstance(parsed, Text):
        return content_hash([own_id, parsed.text])
    ids = parsed.input_ids.astype("<i4").tobytes()
    mask = b"" if parsed.loss_mask is None else parsed.loss_mask.tobytes()
    head = json.dumps([own_id, len(parsed.input_ids), *_image_hashes(parsed)])
    return xxhash.xxh3_128_digest(head.encode() + ids + mask)


def default_id(parsed: Parsed, row_hash: bytes) -> str:
    """Return the id of a row that has none. Unlike `row_hash`, it ignores every order of keys."""
    if isinstance(parsed, Chat) and parsed.has_tools:
        return content_id(content_hash(_chat_content(None, parsed)))
    return content_id(row_hash)


def _chat_content(own_id: str | None, chat: Chat) -> list[object]:
    content: list[object] = [own_id, chat.messages, chat.tools]
    if chat.settings:
        content.append(chat.settings)
    return [*content, *_image_hashes(chat)]


def _image_hashes(row: Chat | Tokens) -> list[str]:
    hashes = [image.hash for image in row.images]
    for source in row.image_sources:  # a draw hashes rows without loading their images
        data = source if isinstance(source, bytes) else source.encode(errors="surrogatepass")
        hashes.append(xxhash.xxh3_128_hexdigest(data))
    return hashes


class Holder(NamedTuple):
    """The input row, the planned conversation or both that already have an id."""

    source: int | None  # with `row`, the first row of this input that has the id, if any
    row: int | None
    planned_index: int | None  # the conversation of an earlier plan part that has the id, if any
    digest: bytes | None  # a hash by which that conversation is recognized


@contextlib.contextmanager
def database(path: Path | None = None) -> Iterator[sqlite3.Connection]:
    """Open a scratch database, by default in $TMPDIR, so that memory does not grow with the input.

    It has no journal, no syncs, and no locks for NFS to refuse. The file is removed afterwards.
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
        number = errno.EIO if path else errno.EACCES  # only the dump's folder is waited for
        if error.sqlite_errorcode == sqlite3.SQLITE_FULL:
            number = errno.ENOSPC
        message = str(error) if path else f"cannot keep the ids in $TMPDIR: {error}"
        raise OSError(number, message) from error
    finally:
        if path:
            path.unlink(missing_ok=True)


class Ids:
    """A table of the ids that are taken, by the rows read so far or by a plan."""

    def __init__(
        self,
        connection: sqlite3.Connection,
        planned: Iterable[tuple[str, int, bytes]] = (),
        table: str = "ids",
    ) -> None:
        """Create the table. `planned` gives each planned conversation's id, index and digest."""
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
        """Give the id to this row, unless an earlier row has it. Return the previous holder."""
        key = _key(name)
        insert = f"INSERT OR IGNORE INTO {self._table} VALUES (?, ?, ?, NULL, NULL, 0)"
        if self._run(insert, (key, source, row)).rowcount:
            return None
        holder = self.holder(name)
        if holder and holder.row is None:  # only a planned conversation has it so far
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
        for name in self.numbered(stem, first_number):
            holder = self.take(name, source, row)
            if not holder or holder.row is None:
                break
        return name, holder

    def numbered(self, stem: str, first_number: int = 1) -> Iterator[str]:
        """Yield `stem`, which must be taken to go on, and then the numbers not yet tried for it."""
        yield stem
        key = (_key(stem),)
        while True:
            self._run(f"UPDATE {self._table} SET repeats=repeats+1 WHERE key=?", key)
            (repeats,) = self._run(f"SELECT repeats FROM {self._table} WHERE key=?", key).fetchone()
            yield f"{stem}-{first_number + repeats - 1}"


def _key(name: str) -> bytes:
    return xxhash.xxh3_128_digest(name.encode())
