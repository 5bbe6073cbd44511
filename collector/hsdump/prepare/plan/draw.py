"""Drawing a sample or a token budget from inputs that can only be read from start to end.

Each row gets a key from the seed and its content, and rows are taken in the order of their keys
until a share is full. So a larger draw contains a smaller one. One pass finds the keys. Each
further pass tokenizes about as many rows as the shares still need, and two are mostly enough.
"""

import contextlib
import itertools
import math
import pickle
import sqlite3
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import xxhash

from hsdump.prepare.plan.ledger import duplicate, duplicate_id
from hsdump.prepare.plan.options import MixOptions
from hsdump.prepare.plan.processes import Batch, RowReader, scanning
from hsdump.prepare.plan.scanner import Scanned, Scanner, ScanResult
from hsdump.prepare.rows.conversation import RowError
from hsdump.prepare.rows.ids import Ids
from hsdump.store.dump.plan_part import Share

Scan = tuple[Batch, list[Scanned]]

_UNREADABLE = -1  # a key before all others, so that every such row is reported
_MARGIN, _LEAST_ROWS, _MOST_GROWTH = 1.1, 16, 64


def split_total(total: int, weights: Sequence[float]) -> list[int]:
    """In whole numbers that add up, by the largest remainders."""
    exact = [total * Fraction(weight) / sum(map(Fraction, weights)) for weight in weights]
    parts = list(map(math.floor, exact))
    for at in sorted(range(len(parts)), key=lambda at: parts[at] - exact[at])[: total - sum(parts)]:
        parts[at] += 1
    return parts


def _storable(name: str) -> str | None:
    return name.encode(errors="backslashreplace").decode()


def _key(data: bytes, seed: int) -> int:
    return xxhash.xxh3_64_intdigest(data, seed) >> 1  # SQLite's integers have a sign


@dataclass
class _Candidates:
    """The rows from which one share is drawn."""

    share: Share
    first: int = 1  # its first place in the table of keys; the others follow
    unreadable: int = 0
    tried: int = 0
    is_full: bool = False

    @property
    def is_open(self) -> bool:
        return not self.is_full and self.tried < self.share.rows

    def next_places(self, most_per_row: int) -> range:
        share, usable = self.share, self.tried - self.unreadable
        if not self.tried:
            count = self.unreadable + share.wanted / most_per_row * _MARGIN
        else:
            needed = (share.wanted - share.taken) * usable / max(share.taken, 1e-9) * _MARGIN
            count = min(needed, usable * _MOST_GROWTH)
        stop = min(self.tried + int(count) + _LEAST_ROWS, share.rows)
        return range(self.first + self.tried, self.first + stop)


class Draw:
    def __init__(
        self,
        connection: sqlite3.Connection,
        mix: MixOptions,
        reader: RowReader,
        scanner: Scanner,
        planned: Iterable[tuple[str, int, bytes]],
    ) -> None:
        """`planned` has the token hash, index and row hash of what the dump holds already."""
        self._db, self._mix, self._reader, self._scanner = connection, mix, reader, scanner
        self._seed = mix.seed or 0
        self._ids, self._twins = Ids(connection), Ids(connection, planned, table="twins")
        unit = "conversations" if mix.sample else "tokens"
        amounts = split_total(mix.sample or mix.token_budget or 0, mix.weights or [1])
        names = [*map(_storable, scanner.options.input_file)] if mix.weights else [None]
        self.shares = [
            Share(input=name, unit=unit, wanted=amount)
            for name, amount in zip(names, amounts, strict=True)
        ]
        self._pools = [_Candidates(share) for share in self.shares]

    def scans(self, limit: int | None) -> Generator[Scan, None, None]:
        """The rows that were drawn, in input order, and the unusable ones met on the way."""
        self._find_keys()
        self._db.execute("CREATE TABLE tried (place INTEGER PRIMARY KEY, data)")
        self._db.execute(
            "CREATE TABLE drawn (source, row, place, errors, PRIMARY KEY (source, row))"
        )
        most_per_row = 1 if self._mix.sample else self._scanner.encoder.options.max_seq_len
        while pools := [pool for pool in self._pools if pool.is_open]:
            rounds = [pool.next_places(most_per_row) for pool in pools]
            self._tokenize(rounds)
            for pool, places in zip(pools, rounds, strict=True):
                self._take(pool, places)
        for pool in self._pools:
            pool.share.is_short = not pool.is_full and pool.share.wanted > 0
        rows = self._db.execute(
            "SELECT source, data, errors FROM drawn CROSS JOIN tried USING (place) "
            "ORDER BY source, row"
        )
        for source, data, errors in itertools.islice(rows, limit):
            record, scanned = pickle.loads(data)
            yield (source, [record]), list(map(_with_error, scanned, pickle.loads(errors)))

    def _find_keys(self) -> None:
        """Copies of a row get keys of their own, or they would all be drawn together."""
        db, seed = self._db, self._seed
        db.execute("CREATE TABLE hashes (pool, hash, source, row)")
        with scanning(self._hashes, self._reader.batches("Drawing")) as scans:
            for (source, records), hashes in scans:
                number = self._reader.sources[source].input if self._mix.weights else 0
                self.shares[number].rows += len(records)
                self._pools[number].unreadable += hashes.count(_UNREADABLE)
                rows = zip(hashes, (record.row for record in records), strict=True)
                db.executemany(f"INSERT INTO hashes VALUES ({number}, ?, {source}, ?)", rows)
        db.create_function("copy_key", 2, lambda *both: _key(b"%d %d" % both, seed))
        db.execute("CREATE TABLE keys (place INTEGER PRIMARY KEY, source, row)")
        db.execute(
            "INSERT INTO keys (source, row) SELECT source, row FROM (SELECT *, row_number() OVER "
            "(PARTITION BY pool, hash ORDER BY source, row) AS copy FROM hashes) ORDER BY pool, "
            f"CASE WHEN copy = 1 OR hash = {_UNREADABLE} THEN hash ELSE copy_key(hash, copy) END, "
            "source, row"
        )
        db.execute("DROP TABLE hashes")
        for before, pool in itertools.pairwise(self._pools):
            pool.first = before.first + before.share.rows

    def _hashes(self, batch: Batch) -> list[int]:
        hashes = []
        for record in batch[1]:
            try:
                hashes.append(_key(self._scanner.content_key(record), self._seed))
            except RowError:
                hashes.append(_UNREADABLE)
        return hashes

    def _tokenize(self, rounds: list[range]) -> None:
        db = self._db
        db.execute(
            "CREATE TABLE wanted (source, row, place, PRIMARY KEY (source, row)) WITHOUT ROWID"
        )
        for places in rounds:
            db.execute(
                "INSERT INTO wanted SELECT source, row, place FROM keys WHERE place >= ? AND "
                "place < ? ORDER BY source, row",
                (places.start, places.stop),
            )

        def rows_of(source: int) -> Iterator[int]:
            select = "SELECT row FROM wanted WHERE source=? ORDER BY row"
            return (row for (row,) in db.execute(select, (source,)))

        insert = "INSERT INTO tried SELECT place, ? FROM wanted WHERE source=? AND row=?"
        batches = self._reader.batches("Tokenizing", rows_of)
        with scanning(self._scanner, batches) as scans:
            for (source, records), results in scans:
                by_row = itertools.groupby(results, lambda scanned: scanned.row)
                for record, (row, scanned) in zip(records, by_row, strict=True):
                    db.execute(insert, (pickle.dumps((record, list(scanned))), source, row))
        db.execute("DROP TABLE wanted")

    def _take(self, pool: _Candidates, places: range) -> None:
        select = "SELECT place, source, row, data FROM tried JOIN keys USING (place) "
        select += "WHERE place >= ? AND place < ? ORDER BY place"
        pool.tried += len(places)
        with contextlib.closing(self._db.execute(select, (places.start, places.stop))) as rows:
            for place, source, row, data in rows:
                if pool.is_full and place >= pool.first + pool.unreadable:
                    break
                if errors := list(self._fill(pool, source, pickle.loads(data)[1])):
                    values = source, row, place, pickle.dumps(errors)
                    self._db.execute("INSERT INTO drawn VALUES (?, ?, ?, ?)", values)

    def _fill(
        self, pool: _Candidates, source: int, row: list[Scanned]
    ) -> Iterator[RowError | None]:
        """For each of the row's conversations that is drawn, why it repeats an earlier one."""
        share = pool.share
        for scanned in row:
            error = self._repeats(source, scanned)
            if not error and (num_tokens := scanned.outcome.num_tokens):
                size = 1 if self._mix.sample else num_tokens
                pool.is_full = share.taken + size >= share.wanted
                if share.taken + size > share.wanted:
                    return
                share.taken += size
            yield error

    def _repeats(self, source: int, scanned: Scanned) -> RowError | None:
        """Decided here, in the order of keys, so that a repeat takes up none of a share."""
        files, token_hash = self._reader.files, scanned.outcome.token_hash
        holder = scanned.name is not None and self._ids.take(scanned.name, source, scanned.row)
        if self._mix.drop_duplicates and token_hash:
            twin = self._twins.holder(token_hash.hex())
            # Of a planned conversation's rows, the one that it was made from stays the first.
            if twin and (twin.row is not None or twin.digest != scanned.row_hash):
                return duplicate(files, twin)
            if not holder:
                self._twins.take(token_hash.hex(), source, scanned.row)
        return duplicate_id(files, holder) if holder else None


def _with_error(scanned: Scanned, error: RowError | None) -> Scanned:
    if error is None:
        return scanned
    return Scanned(
        scanned.row, scanned.id, outcome=ScanResult(reason=error.reason, detail=error.detail)
    )
