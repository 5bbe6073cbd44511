"""What an earlier part of the plan found for each row, so that no row is tokenized twice."""

import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hsdump.store.dump.plan import Plan
from hsdump.store.dump.plan_part import READING


class Outcome(NamedTuple):
    """What became of a row's content, whatever its id and position. Ledger columns."""

    token_hash: bytes | None = None  # of ids and mask; None where there is a reason
    num_tokens: int | None = None
    num_trained: int | None = None
    notes: str | None = None
    reason: str | None = None
    detail: str | None = None


class KnownRows:
    """The outcomes in the last ledger, by row hash. Forked workers read it too."""

    def __init__(self, connection: sqlite3.Connection, path: Path, plan: Plan) -> None:
        self._uri = f"{path.as_uri()}?immutable=1"
        self._connections = {os.getpid(): connection}
        self.is_current = plan.parts[-1].reading == READING  # or else rows may read otherwise now
        columns = ["row_hash", *Outcome._fields]
        connection.execute(
            f"CREATE TABLE known ({', '.join(columns)}, PRIMARY KEY (row_hash)) WITHOUT ROWID"
        )
        insert = f"INSERT OR IGNORE INTO known VALUES ({', '.join('?' * len(columns))})"
        for table in plan.ledger(columns):
            connection.executemany(insert, self._outcomes(table.to_pydict()))
        connection.commit()

    def get(self, row_hash: bytes | None) -> Outcome | None:
        if (pid := os.getpid()) not in self._connections:  # a connection must not cross a fork
            self._connections[pid] = sqlite3.connect(self._uri, uri=True)
        cursor = self._connections[pid].execute("SELECT * FROM known WHERE row_hash=?", [row_hash])
        found = cursor.fetchone()
        return Outcome(*found[1:]) if found else None

    @staticmethod
    def _outcomes(columns: dict[str, list]) -> Iterator[tuple]:
        for row_hash, *values in zip(*columns.values(), strict=True):
            outcome = Outcome(*values)
            if outcome.token_hash:  # it was tokenized, so a reason can only be an id's conflict
                yield row_hash, *outcome._replace(reason=None, detail=None)
            elif row_hash and outcome.reason not in ("duplicate_id", "changed"):
                yield row_hash, *outcome
