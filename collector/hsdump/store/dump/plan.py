"""A dump's plan on disk: reading its units, conversations and ledger, and committing a part.

A unit is a group of conversations that is dumped and committed together. The plan is a series of
parts, `plan/0000/`, `plan/0001/` and so on. A part is never edited. plan_part.py describes its
files.
"""

import contextlib
import errno
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from hsdump.common.commit import make_folder, storage_errors, sync, temp_path
from hsdump.common.errors import RESTORE, DamagedError, UsageError, first_line
from hsdump.common.outages import exists, list_folder, open_stored, raise_if_outage, read_if_present
from hsdump.store.dump import plan_part as layout
from hsdump.store.dump.image_setup import ImageSetup
from hsdump.store.dump.names import PLAN
from hsdump.store.dump.plan_part import PlanPart
from hsdump.store.dump.settings import DumpSettings
from hsdump.store.states.conversation import Conversation, Image, ImagePrompt

_PART_NAME = re.compile(r"\d{4}")
_FIRST_WINDOW_TOKENS, _MAX_WINDOW_TOKENS = 2**16, 2**25
_ROW_OVERHEAD_TOKENS = 200  # a row's Python objects take as much memory as this many tokens


@dataclass(frozen=True, eq=False)
class Units:
    """The sizes of a plan's units. Each array is indexed by unit number."""

    num_conversations: np.ndarray
    num_tokens: np.ndarray
    num_trained: np.ndarray
    num_stored_rows: np.ndarray  # fewer than num_tokens with shared prefixes or a window
    shared_prefixes: np.ndarray  # whether the unit was planned to share them

    def __len__(self) -> int:
        return len(self.num_conversations)


class Plan:
    """The parts that exist when the plan is opened. Threads can share it: it keeps no file open."""

    def __init__(self, root: Path, num_parts: int | None = None) -> None:
        self.root = Path(root).absolute()
        numbers = range(_num_parts(self.root) if num_parts is None else num_parts)
        self.parts = [_read_part(part_folder(self.root, number)) for number in numbers]
        self.num_conversations = sum(part.num_conversations for part in self.parts)
        table = self._table(layout.UNITS, layout.UNITS_SCHEMA, layout.UNITS_SCHEMA.names)
        self.units = Units(
            **{name: table[name].to_numpy() for name in table.column_names},
            shared_prefixes=np.repeat(
                np.array([part.shared_prefixes for part in self.parts], bool),
                np.array([part.num_units for part in self.parts], int),
            ),
        )

    @cached_property
    def removed(self) -> np.ndarray:
        """A mask of the conversations that were removed from their input. Nothing may use them."""
        removed = np.zeros(self.num_conversations, bool)
        if self.parts and self.parts[-1].counts.get(layout.REMOVED):
            for table in self.ledger(["status", "index"]):
                with _reading(self.root / PLAN):
                    lines = table.filter(pc.equal(table["status"], layout.REMOVED))
                    removed[lines["index"].to_numpy()] = True
        return removed

    def holdout_ranks(self, share: float) -> np.ndarray:
        """Give each conversation its group's rank, or -1 if a trainer is to validate on it."""
        from hsdump.store.dump.sides import ranks_in_plan  # which reads plans

        return ranks_in_plan(self, share)

    @property
    def images(self) -> ImageSetup | None:
        """The image processor's setup, or None if the plan has no images."""
        return next((part.images for part in reversed(self.parts) if part.images), None)

    @property
    def image_tables(self) -> list[Path]:
        """The files that say where the plan's images are, newest first."""
        numbers = (number for number, part in enumerate(self.parts) if part.images)
        return [part_folder(self.root, number) / layout.IMAGES for number in numbers][::-1]

    def read_unit(self, number: int) -> list[Conversation]:
        """Return a unit's conversations, in the order in which a shard stores them."""
        with self._unit_table(number) as table:
            conversations = [_conversation(**row) for row in table.to_pylist()]
            if sum(map(len, conversations)) != self.units.num_tokens[number]:
                raise ValueError(f"unit {number} has another number of tokens")
            return conversations

    def read_conversation(self, unit: int, index: int) -> Conversation:
        with self._unit_table(unit) as table:
            (at,) = np.flatnonzero(table["index"].to_numpy() == index)
            return _conversation(**table.slice(at, 1).to_pylist()[0])

    def read_in_order(self, indexes: np.ndarray) -> Iterator[Conversation]:
        """Yield these conversations, reading each unit once for a window of them.

        The windows start small, so that the first conversation comes at once.
        """
        units, lengths = (c.to_numpy()[indexes] for c in self.catalog(["unit", "num_tokens"]))
        sizes = np.cumsum(lengths.astype(np.int64) + _ROW_OVERHEAD_TOKENS)
        start, size = 0, _FIRST_WINDOW_TOKENS
        while start < len(indexes):
            stop = int(sizes.searchsorted(sizes[start] + size))
            wanted, found = pa.array(indexes[start:stop]), {}
            for unit in np.unique(units[start:stop]).tolist():
                with self._unit_table(unit) as table:
                    rows = table.filter(pc.is_in(table["index"], wanted)).to_pylist()
                    found.update({row["index"]: _conversation(**row) for row in rows})
            with _reading(self.root / PLAN):
                window = [found[index] for index in wanted.to_pylist()]
            yield from window
            start, size = stop, min(2 * size, _MAX_WINDOW_TOKENS)

    def catalog(self, columns: Sequence[str] = layout.CATALOG_SCHEMA.names) -> pa.Table:
        """Return a table whose row i is about conversation i."""
        return self._table(layout.CATALOG, layout.CATALOG_SCHEMA, columns)

    def num_kept(self) -> np.ndarray:
        """Return an array whose entry i counts the tokens of conversation i that get states."""
        if not (self.parts and self.parts[0].window):
            return self.catalog(["num_tokens"])[0].to_numpy()
        table = self._table(layout.WINDOWS, layout.WINDOWS_SCHEMA, ["num_kept"])
        if len(table) != self.num_conversations:
            raise DamagedError(f"{self.root / PLAN} is damaged (in {layout.WINDOWS}): {RESTORE}")
        return table[0].to_numpy()

    def stored_origins(self, columns: Sequence[str]) -> pa.Table:
        """Return a table whose row i is about conversation i. It has nulls for a part of 0.1."""
        schema = layout.ORIGINS_SCHEMA
        tables = [schema.empty_table().select(list(columns))]
        for number, part in enumerate(self.parts):
            path, count = part_folder(self.root, number) / layout.ORIGINS, part.num_conversations
            if part.has_origins:
                tables.append(read_table(path, schema, columns))
            else:
                tables.append(pa.table({n: pa.nulls(count, schema.field(n).type) for n in columns}))
            if len(tables[-1]) != count:
                raise DamagedError(f"{path} is damaged (it and part.json disagree): {RESTORE}")
        return pa.concat_tables(tables)

    def ledger(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Yield the current ledger in pieces: the input's rows, then the conversations it lacks."""
        if self.parts:
            folder = part_folder(self.root, len(self.parts) - 1)
            yield from read_ledger(folder, columns)

    def token_hashes(self) -> np.ndarray:
        """Return an array whose entry i is the `token_hash` of conversation i."""
        hashes = np.zeros(self.num_conversations, "V16")
        for table in self.ledger(["index", "token_hash"]):
            with _reading(self.root / PLAN):
                indexes, found = table.drop_null().columns
                hashes[indexes.to_numpy()] = np.frombuffer(b"".join(found.to_pylist()), "V16")
        return hashes

    def first_rows(self, count: int) -> list[int]:
        """Return the indexes of the conversations that the input's first `count` rows gave."""
        indexes: list[int] = []
        num_rows, previous = 0, None
        for table in self.ledger(["file", "row", "status", "index"]):
            for file, row, status, index in zip(*table.to_pydict().values(), strict=True):
                if (file, row) != previous:  # with --per-turn, a row has several lines
                    num_rows, previous = num_rows + 1, (file, row)
                if num_rows > count:
                    return indexes
                if status == layout.PLANNED:
                    indexes.append(index)
        return indexes

    def discard(self) -> None:
        """Remove the parts, the last one first, so that a kill leaves a shorter plan."""
        folders = [part_folder(self.root, number) for number in range(len(self.parts))]
        for folder, part in zip(folders, self.parts, strict=True):
            if strays := set(list_folder(folder)) - set(part.file_names):
                raise UsageError(f"{folder / min(strays)} is not hsdump's: move it out of the dump")
        for folder in reversed(folders):
            with building(self.root) as temp, contextlib.suppress(FileNotFoundError):
                folder.rename(temp / folder.name)

    def copy_to(self, other_root: Path) -> None:
        """Give another dump this plan. Parts that it already has are kept."""
        for number, part in enumerate(self.parts):
            final = part_folder(other_root, number)
            if not exists(final):
                with building(other_root) as temp:
                    for name in part.file_names:
                        path = part_folder(self.root, number) / name
                        with _reading(path):  # a missing file is damage, not a failed write
                            open_stored(path).close()
                        shutil.copyfile(path, temp / name)
                    commit_part(temp, final)
            if _read_part(final) != part:
                raise UsageError(f"{other_root} holds another plan: use another --output-dir")

    @contextlib.contextmanager
    def _unit_table(self, number: int) -> Iterator[pa.Table]:
        """Open a unit's row group. A ValueError in the block is reported as damage to the file."""
        for part_number, part in enumerate(self.parts):
            offset = number - part.first_unit
            if 0 <= offset < part.num_units:
                file_number, group = divmod(offset, part.units_per_file)
                path = part_folder(self.root, part_number) / layout.tokens_file(file_number)
                with _parquet(path, layout.TOKENS_SCHEMA, layout.IMAGE_TOKENS_SCHEMA) as file:
                    yield file.read_row_group(group, use_threads=False)
                return
        raise IndexError(f"the plan has no unit {number}")

    def _table(self, name: str, schema: pa.Schema, columns: Sequence[str]) -> pa.Table:
        tables = [schema.empty_table().select(list(columns))]
        for number in range(len(self.parts)):
            tables.append(read_table(part_folder(self.root, number) / name, schema, columns))
        with _reading(self.root / PLAN):
            return pa.concat_tables(tables)


def plan_identity(root: Path) -> str:
    """Return a hash that changes when the dump is planned anew, but not when its plan grows."""
    paths = root / DumpSettings.file_name, part_folder(root, 0) / layout.PART
    return xxhash.xxh3_64_hexdigest(b"".join(read_if_present(path) or b"" for path in paths))


def part_folder(root: Path, number: int) -> Path:
    return root / PLAN / f"{number:04d}"


def read_table(path: Path, schema: pa.Schema, columns: Sequence[str] | None = None) -> pa.Table:
    with _parquet(path, schema) as file:
        return file.read(columns and list(columns), use_threads=False)


def read_units(folder: Path, part: PlanPart) -> Iterator[list[Conversation]]:
    """Yield the units of a part that is not committed yet."""
    for name in part.token_files:
        with _parquet(folder / name, layout.TOKENS_SCHEMA, layout.IMAGE_TOKENS_SCHEMA) as file:
            for group in range(file.num_row_groups):
                rows = file.read_row_group(group, use_threads=False).to_pylist()
                yield [_conversation(**row) for row in rows]


def read_ledger(folder: Path, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
    with _parquet(folder / layout.LEDGER, layout.LEDGER_SCHEMA) as file:
        for group in range(file.num_row_groups):
            yield file.read_row_group(group, columns, use_threads=False)


def source_names(plan: Plan) -> pa.DictionaryArray:
    """Return an array whose entry i names the input in which conversation i was last seen.

    For a generated row it names the input of the row that it answers.
    """
    names = pc.coalesce(plan.stored_origins(["source"])[0], ledger_lines(plan, ["file"])[0])
    return names.combine_chunks().dictionary_encode()


def first_words(hashes: pa.ChunkedArray) -> np.ndarray:
    """Return the first 64 bits of each hash in a column of the ledger."""
    values = hashes.cast(pa.binary(16)).combine_chunks()
    words = np.frombuffer(values.buffers()[1] or b"", "<u8", 2 * len(values), 16 * values.offset)
    return words[::2].copy()


def ledger_lines(plan: Plan, columns: Sequence[str], indexes: np.ndarray | None = None) -> pa.Table:
    """Return the ledger lines of the conversations in `indexes`, or of all, in that order."""
    names = list(dict.fromkeys([*columns, "index"]))
    lines = pa.concat_tables(
        [layout.LEDGER_SCHEMA.empty_table().select(names), *plan.ledger(names)]
    )
    planned = np.flatnonzero(pc.is_valid(lines["index"]).to_numpy())
    listed = lines["index"].drop_null().to_numpy()
    order = np.argsort(listed, kind="stable")
    if not np.array_equal(listed[order], np.arange(plan.num_conversations)):
        raise DamagedError(
            f"{plan.root / PLAN} is damaged (its ledger and part.json disagree): {RESTORE}"
        )
    if indexes is not None:
        order = order[indexes]
    return lines.select(list(columns)).take(planned[order])


@contextlib.contextmanager
def building(root: Path) -> Iterator[Path]:
    """Yield a temporary folder to build a part in. It is removed unless it was committed."""
    with storage_errors(root):
        temp = temp_path(root)
        try:
            temp.mkdir()
            yield temp
        finally:
            shutil.rmtree(temp, ignore_errors=True)


def commit_part(temp: Path, final: Path) -> bool:
    """Sync a part and give it its final name. Return False if another process got there first."""
    for path in [*temp.iterdir(), temp]:
        sync(path)
    make_folder(final.parent)
    try:
        temp.rename(final)  # never replaces a folder that holds files
    except OSError as error:
        if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
            raise
        return False
    sync(final.parent)
    return True


def _num_parts(root: Path) -> int:
    """Count by the highest number, so that a lost part is an error and not the plan's end."""
    names = list_folder(root / PLAN)
    return max((int(name) + 1 for name in names if _PART_NAME.fullmatch(name)), default=0)


def _read_part(folder: Path) -> PlanPart:
    with _reading(folder / layout.PART), open_stored(folder / layout.PART) as file:
        return PlanPart.model_validate_json(file.read())


def _conversation(
    index: int,
    id: str,
    input_ids: bytes,
    loss_mask: bytes,
    prompt_ids: bytes | None = None,
    images: list[dict[str, Any]] | None = None,
) -> Conversation:
    """Make a conversation from the columns of a token file."""
    prompt = None
    if prompt_ids:
        parsed = tuple(Image(grid=tuple(image.pop("grid")), **image) for image in images or ())
        prompt = ImagePrompt(_token_ids(prompt_ids), parsed)
    mask = np.frombuffer(loss_mask, np.uint8).copy()
    return Conversation(index, id, _token_ids(input_ids), mask, prompt)


def _token_ids(data: bytes) -> np.ndarray:
    return np.frombuffer(data, "<i4").astype(np.int32)  # a copy, which torch can take


@contextlib.contextmanager
def _parquet(path: Path, *schemas: pa.Schema) -> Iterator[Any]:
    with (
        _reading(path),
        open_stored(path) as raw,  # Arrow cannot open a path that is not UTF-8
        pq.ParquetFile(raw, page_checksum_verification=True, pre_buffer=False) as file,
    ):
        if file.schema_arrow not in schemas:  # checksums cover only the pages
            raise ValueError("other columns")
        yield file


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Report a failure in the block as damage to the file at `path`, unless it may pass."""
    try:
        yield
    except PermissionError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (OSError, ValueError, TypeError, LookupError, pa.ArrowException) as error:
        raise_if_outage(error, path)
        cause = first_line(error)
        raise DamagedError(f"{path} is damaged ({cause}): {RESTORE}") from None
