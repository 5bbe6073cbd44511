"""Drawing rows at random for --sample and --token-budget, from inputs that are read sequentially.

Each row gets a random key from the seed and its content. Rows are taken in key order until each
input's share is full, so a larger draw contains a smaller one. The first pass over the input finds
the keys. Each further pass tokenizes about as many rows as the shares still need, and two such
passes are usually enough.

The work is kept in SQLite. `keys` gives each row a position in key order, `tokenized` holds the
scanner's results by position, and `drawn` lists the rows that were taken.
"""

import contextlib
import itertools
import math
import pickle
import sqlite3
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Protocol

import xxhash

from hsdump.prepare.chat.encoder import Encoder
from hsdump.prepare.plan.batches import Batch, RowReader
from hsdump.prepare.plan.ledger import duplicate
from hsdump.prepare.plan.options import MixOptions
from hsdump.prepare.plan.processes import scanning
from hsdump.prepare.plan.roster import duplicate_id
from hsdump.prepare.plan.scanner import Scanned, ScanResult
from hsdump.prepare.rows.conversation import RowError
from hsdump.prepare.rows.ids import Ids
from hsdump.prepare.rows.options import InputOptions
from hsdump.prepare.rows.records import Record
from hsdump.store.dump.plan_part import Share

Scan = tuple[Batch, list[Scanned]]

_UNREADABLE = -1  # a key before all others, so that every such row is reported
_MARGIN = 1.1  # a pass tokenizes this many times the rows that it expects to need
_EXTRA_ROWS = 16  # and this many more
_MAX_GROWTH = 64  # but at most this many times the rows that were tokenized before


class RowScanner(Protocol):
    """What a draw needs of a `Scanner`. `generate` has its own, for rows without answers."""

    @property
    def options(self) -> InputOptions: ...

    @property
    def encoder(self) -> Encoder: ...

    def __call__(self, batch: Batch) -> list[Scanned]: ...

    def content_key(self, record: Record) -> bytes: ...


def split_total(total: int, weights: Sequence[float]) -> list[int]:
    """Split `total` by weight into whole numbers that add up to it (largest remainder method)."""
    exact = [total * Fraction(weight) / sum(map(Fraction, weights)) for weight in weights]
    parts = list(map(math.floor, exact))
    by_remainder = sorted(range(len(parts)), key=lambda at: parts[at] - exact[at])
    for at in by_remainder[: total - sum(parts)]:
        parts[at] += 1
    return parts


def _escape_surrogates(name: str) -> str | None:
    return name.encode(errors="backslashreplace").decode()


def _key(data: bytes, seed: int) -> int:
    return xxhash.xxh3_64_intdigest(data, seed) >> 1  # SQLite's integers have a sign


@dataclass
class _Candidates:
    """The rows from which one share is drawn. They have consecutive positions in `keys`."""

    share: Share
    first_position: int = 1
    num_unreadable: int = 0  # these come first
    num_tried: int = 0
    is_full: bool = False

    @property
    def needs_pass(self) -> bool:
        return not self.is_full and self.num_tried < self.share.rows

    def next_positions(self, max_per_row: int) -> range:
        """Estimate which rows to tokenize next. One row adds at most `max_per_row` to the share."""
        share = self.share
        if not self.num_tried:
            count = self.num_unreadable + share.wanted / max_per_row * _MARGIN
        else:
            num_readable = self.num_tried - self.num_unreadable
            needed = (share.wanted - share.taken) * num_readable / max(share.taken, 1e-9) * _MARGIN
            count = min(needed, num_readable * _MAX_GROWTH)
        stop = min(self.num_tried + int(count) + _EXTRA_ROWS, share.rows)
        return range(self.first_position + self.num_tried, self.first_position + stop)


class Draw:
    def __init__(
        self,
        connection: sqlite3.Connection,
        mix: MixOptions,
        reader: RowReader,
        scanner: RowScanner,
        planned: Iterable[tuple[str, int, bytes]],
    ) -> None:
        """Prepare a draw. `planned` gives the token hash, index and row hash of what is planned."""
        self._db, self._mix, self._reader, self._scanner = connection, mix, reader, scanner
        self._seed = mix.seed or 0
        self._ids = Ids(connection)
        self._token_hashes = Ids(connection, planned, table="token_hashes")
        unit = "conversations" if mix.sample else "tokens"
        amounts = split_total(mix.sample or mix.token_budget or 0, mix.weights or [1])
        names = [*map(_escape_surrogates, scanner.options.input_file)] if mix.weights else [None]
        self.shares = [
            Share(input=name, unit=unit, wanted=amount)
            for name, amount in zip(names, amounts, strict=True)
        ]
        self._pools = [_Candidates(share) for share in self.shares]

    def scans(self, limit: int | None) -> Generator[Scan, None, None]:
        """Yield the drawn rows in input order, with the unusable rows that were met on the way."""
        self._find_keys()
        self._db.execute("CREATE TABLE tokenized (position INTEGER PRIMARY KEY, data)")
        self._db.execute(
            "CREATE TABLE drawn (source, row, position, errors, PRIMARY KEY (source, row))"
        )
        max_per_row = 1 if self._mix.sample else self._scanner.encoder.max_tokens
        while pools := [pool for pool in self._pools if pool.needs_pass]:
            rounds = [pool.next_positions(max_per_row) for pool in pools]
            self._tokenize(rounds)
            for pool, positions in zip(pools, rounds, strict=True):
                self._take(pool, positions)
        for pool in self._pools:
            pool.share.is_short = not pool.is_full and pool.share.wanted > 0
        rows = self._db.execute(
            "SELECT source, data, errors FROM drawn CROSS JOIN tokenized USING (position) "
            "ORDER BY source, row"
        )
        for source, data, errors in itertools.islice(rows, limit):
            record, scanned = pickle.loads(data)
            yield (source, [record]), list(map(_with_error, scanned, pickle.loads(errors)))

    def _find_keys(self) -> None:
        """Fill the `keys` table. Copies of a row get different keys, so each is drawn alone."""
        db, seed = self._db, self._seed
        db.execute("CREATE TABLE hashes (pool, hash, source, row)")
        with scanning(self._hashes, self._reader.batches("Drawing")) as scans:
            for (source, records), hashes in scans:
                number = self._reader.sources[source].input if self._mix.weights else 0
                self.shares[number].rows += len(records)
                self._pools[number].num_unreadable += hashes.count(_UNREADABLE)
                rows = zip(hashes, (record.row for record in records), strict=True)
                db.executemany(f"INSERT INTO hashes VALUES ({number}, ?, {source}, ?)", rows)
        db.create_function("copy_key", 2, lambda *both: _key(b"%d %d" % both, seed))
        db.execute("CREATE TABLE keys (position INTEGER PRIMARY KEY, source, row)")
        db.execute(
            "INSERT INTO keys (source, row) SELECT source, row FROM (SELECT *, row_number() OVER "
            "(PARTITION BY pool, hash ORDER BY source, row) AS copy FROM hashes) ORDER BY pool, "
            f"CASE WHEN copy = 1 OR hash = {_UNREADABLE} THEN hash ELSE copy_key(hash, copy) END, "
            "source, row"
        )
        db.execute("DROP TABLE hashes")
        for before, pool in itertools.pairwise(self._pools):
            pool.first_position = before.first_position + before.share.rows

    def _hashes(self, batch: Batch) -> list[int]:
        hashes = []
        for record in batch[1]:
            try:
                hashes.append(_key(self._scanner.content_key(record), self._seed))
            except RowError:
                hashes.append(_UNREADABLE)
        return hashes

    def _tokenize(self, rounds: list[range]) -> None:
        """Scan the rows at these positions, in one pass over the input, into `tokenized`."""
        db = self._db
        db.execute(
            "CREATE TABLE wanted (source, row, position, PRIMARY KEY (source, row)) WITHOUT ROWID"
        )
        for positions in rounds:
            db.execute(
                "INSERT INTO wanted SELECT source, row, position FROM keys WHERE position >= ? AND "
                "position < ? ORDER BY source, row",
                (positions.start, positions.stop),
            )

        def wanted_rows(source: int) -> Iterator[int]:
            select = "SELECT row FROM wanted WHERE source=? ORDER BY row"
            return (row for (row,) in db.execute(select, (source,)))

        insert = "INSERT INTO tokenized SELECT position, ? FROM wanted WHERE source=? AND row=?"
        batches = self._reader.batches("Tokenizing", wanted_rows)
        with scanning(self._scanner, batches) as scans:
            for (source, records), results in scans:
                by_row = itertools.groupby(results, lambda scanned: scanned.row)
                for record, (row, scanned) in zip(records, by_row, strict=True):
                    db.execute(insert, (pickle.dumps((record, list(scanned))), source, row))
        db.execute("DROP TABLE wanted")

    def _take(self, pool: _Candidates, positions: range) -> None:
        """Add the rows at these positions to `drawn`, in key order, until the share is full."""
        select = "SELECT position, source, row, data FROM tokenized JOIN keys USING (position) "
        select += "WHERE position >= ? AND position < ? ORDER BY position"
        pool.num_tried += len(positions)
        with contextlib.closing(
            self._db.execute(select, (positions.start, positions.stop))
        ) as rows:
            for position, source, row, data in rows:
                if pool.is_full and position >= pool.first_position + pool.num_unreadable:
                    break
                _, conversations = pickle.loads(data)
                errors = list(self._fill(pool, source, conversations))
                if errors:
                    values = source, row, position, pickle.dumps(errors)
                    self._db.execute("INSERT INTO drawn VALUES (?, ?, ?, ?)", values)

    def _fill(
        self, pool: _Candidates, source: int, conversations: list[Scanned]
    ) -> Iterator[RowError | None]:
        """Add a row's conversations to the share while they fit. Yield their errors, or None."""
        share = pool.share
        for scanned in conversations:
            error = self._duplicate_error(source, scanned)
            if not error and scanned.result.token_hash and scanned.result.num_tokens:
                size = 1 if self._mix.sample else scanned.result.num_tokens
                pool.is_full = share.taken + size >= share.wanted
                if share.taken + size > share.wanted:
                    return
                share.taken += size
            yield error

    def _duplicate_error(self, source: int, scanned: Scanned) -> RowError | None:
        """Find repeated ids and tokens before the ledger does, so that they use up no share."""
        files, token_hash = self._reader.files, scanned.result.token_hash
        holder = None
        if scanned.conversation_id is not None:
            holder = self._ids.take(f"{source} {scanned.conversation_id}", source, scanned.row)
        if self._mix.drop_duplicates and token_hash:
            original = self._token_hashes.holder(token_hash.hex())
            # The row that a planned conversation was made from is no duplicate of it.
            if original and (original.row is not None or original.digest != scanned.row_hash):
                return duplicate(files, original)
            if not holder:
                self._token_hashes.take(token_hash.hex(), source, scanned.row)
        return duplicate_id(files, holder) if holder else None


def _with_error(scanned: Scanned, error: RowError | None) -> Scanned:
    if error is None:
        return scanned
    return Scanned(scanned.row, scanned.id, result=ScanResult.of(error))
