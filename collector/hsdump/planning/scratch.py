"""The planner's look-up tables. They are on disk, so that memory does not grow with the input."""

import contextlib
import errno
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import xxhash

from hsdump.dump.plan import Plan

_CACHE_KIB = 32 * 1024


class Outcome(NamedTuple):
    """What became of a row's content, whatever its id and position. Ledger columns."""

    token_hash: bytes | None = None  # of ids and mask; None where there is a reason
    num_tokens: int | None = None
    num_trained: int | None = None
    notes: str | None = None
    reason: str | None = None
    detail: str | None = None


class Holder(NamedTuple):
    """Who has an id."""

    source: int | None  # the first row with it in this input, if there was one yet
    row: int | None
    planned_index: int | None  # its conversation in an earlier part, if any
    token_hash: bytes | None


@contextlib.contextmanager
def database(path: Path) -> Iterator[sqlite3.Connection]:
    """Private and disposable: no journal, no syncs, and no locks for NFS to refuse."""
    try:
        uri = f"{path.as_uri()}?nolock=1"
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as connection:
            for pragma in ("journal_mode=OFF", "synchronous=OFF", f"cache_size=-{_CACHE_KIB}"):
                connection.execute(f"PRAGMA {pragma}")
            yield connection
    except sqlite3.OperationalError as error:
        full = error.sqlite_errorcode == sqlite3.SQLITE_FULL
        raise OSError(errno.ENOSPC if full else errno.EIO, str(error)) from error
    finally:
        path.unlink(missing_ok=True)


class KnownRows:
    """The outcomes in the last ledger, by row hash. Forked workers read it too."""

    def __init__(self, connection: sqlite3.Connection, path: Path, plan: Plan) -> None:
        self._uri = f"{path.as_uri()}?immutable=1"
        self._connections = {os.getpid(): connection}
        columns = ["row_hash", *Outcome._fields]
        connection.execute(
            f"CREATE TABLE known ({', '.join(columns)}, PRIMARY KEY (row_hash)) WITHOUT ROWID"
        )
        insert = f"INSERT OR IGNORE INTO known VALUES ({', '.join('?' * len(columns))})"
        for table in plan.ledger(columns):
            connection.executemany(insert, self._outcomes(table.to_pydict()))
        connection.commit()

    def get(self, row_hash: bytes) -> Outcome | None:
        if (pid := os.getpid()) not in self._connections:  # a connection must not cross a fork
            self._connections[pid] = sqlite3.connect(self._uri, uri=True)
        cursor = self._connections[pid].execute("SELECT * FROM known WHERE row_hash=?", [row_hash])
        found = cursor.fetchone()
        return Outcome(*found[1:]) if found else None

    @staticmethod
    def _outcomes(columns: dict[str, list]) -> Iterator[tuple]:
        for row_hash, *values in zip(*columns.values(), strict=True):
            outcome = Outcome(*values)
            if outcome.token_hash:  # any reason is about its id, and may no longer hold
                yield row_hash, *outcome._replace(reason=None, detail=None)
            elif row_hash and outcome.reason not in ("duplicate_id", "changed"):
                yield row_hash, *outcome


class Ids:
    """The ids of the plan so far, and of the rows read so far."""

    def __init__(self, connection: sqlite3.Connection, plan: Plan) -> None:
        self._run = connection.cursor().execute
        self._run(
            "CREATE TABLE ids (key PRIMARY KEY, source, row, planned_index, token_hash, repeats) "
            "WITHOUT ROWID"
        )
        for table in plan.ledger(["conversation_id", "index", "token_hash"]):
            planned = zip(*table.drop_null().to_pydict().values(), strict=True)
            connection.executemany(
                "INSERT INTO ids VALUES (?, NULL, NULL, ?, ?, 0)",
                ((_key(name), index, token_hash) for name, index, token_hash in planned),
            )

    def take(self, name: str, source: int, row: int) -> Holder | None:
        """Give the id to this row, unless an earlier row has it. Return who had it before."""
        key = _key(name)
        insert = "INSERT OR IGNORE INTO ids VALUES (?, ?, ?, NULL, NULL, 0)"
        if self._run(insert, (key, source, row)).rowcount:
            return None
        select = "SELECT source, row, planned_index, token_hash FROM ids WHERE key=?"
        holder = Holder(*self._run(select, (key,)).fetchone())
        if holder.row is None:
            self._run("UPDATE ids SET source=?, row=? WHERE key=?", (source, row, key))
        return holder

    def take_numbered(self, stem: str, source: int, row: int) -> tuple[str, Holder | None]:
        """Take the first of `stem`, `stem-1`, `stem-2`... that no earlier row has."""
        name, key = stem, (_key(stem),)
        while (holder := self.take(name, source, row)) and holder.row is not None:
            self._run("UPDATE ids SET repeats=repeats+1 WHERE key=?", key)
            name = f"{stem}-{self._run('SELECT repeats FROM ids WHERE key=?', key).fetchone()[0]}"
        return name, holder


def _key(name: str) -> bytes:
    return xxhash.xxh3_128_digest(name.encode())
