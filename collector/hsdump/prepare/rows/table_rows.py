"""The rows of CSV and TSV files. A cell is text, whatever it looks like."""

import csv
import io
import itertools
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from hsdump.common.errors import UsageError
from hsdump.common.terminal import log
from hsdump.prepare.rows.conversation import RowError
from hsdump.prepare.rows.records import MAX_ROW_CHARS, CsvRow, Payload
from hsdump.prepare.rows.text_stream import BrokenFileError

SEPARATORS = ",\t;|"
_MAX_TITLE_LINES = 20
_BLANK = " \t\xa0\ufeff\x1a\x00"


class _CsvRecord(NamedTuple):
    """A record near the top of a file, as one of the possible separators splits it."""

    cells: list[str]
    separator: str
    lines: range  # more than one if a quoted cell has a line break


def table_rows(chunks: Iterator[str], name: str, known: Collection[str]) -> Iterator[Payload]:
    """Yield a table's rows. The `known` column names tell its header from any titles above it."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    lines = _lines(chunks)
    for num_blank, first in enumerate(lines):
        if first.strip(_BLANK + SEPARATORS + "\n"):
            head = [first, *itertools.islice(lines, _MAX_TITLE_LINES)]
            header = _find_header(head, known)
            if header.lines.start:
                line = num_blank + header.lines.start + 1
                log(f"{name}: the header is on line {line}, and what is above it is passed over")
            reader = csv.reader(
                itertools.chain(head[header.lines.stop :], lines),
                delimiter=header.separator,
                skipinitialspace=header.separator + " " in head[header.lines.start],
                strict=True,
            )
            yield from _rows(reader, header, name, lines_above=num_blank + header.lines.stop)
            return


def _rows(reader: Any, header: _CsvRecord, name: str, lines_above: int) -> Iterator[Payload]:
    columns = _column_names(header.cells, name)
    while True:
        first_line = lines_above + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            cause = f"{error}; quote the whole cell, and double each quote inside it"
            error_row = _bad_record(first_line, lines_above + reader.line_num, cause)
            if (
                lines_above + reader.line_num > first_line
            ):  # a lost quote may hide any number of rows
                raise BrokenFileError(error_row.detail) from None
            yield error_row
            continue
        if cells is None:
            return
        stripped = [cell.strip(_BLANK) for cell in cells]
        if not any(stripped) or stripped == header.cells:  # joined files repeat their header
            continue
        if any(stripped[len(columns) :]) or any(header.cells[len(cells) :]):
            cause = (
                f"{len(cells)} cells under a header of {len(columns)}; quote each cell that holds "
                f"{header.separator!r} or a line break"
            )
            yield _bad_record(first_line, lines_above + reader.line_num, cause)
        else:
            row = CsvRow(pair for pair in zip(columns, cells, strict=False) if pair[1])
            row.header = columns
            yield row


def _find_header(head: list[str], known: Collection[str]) -> _CsvRecord:
    """Return the first record with the most known column names, under its best separator."""
    records = [record for separator in SEPARATORS for record in _parse(head, separator)]
    # A wrong separator does not see a cell's quotes, and takes the cell's lines for records.
    inside_a_cell = {line for record in records for line in record.lines[1:]}

    def score(record: _CsvRecord) -> tuple[int, int, int]:
        num_known = len({cell.lower() for cell in record.cells}.intersection(known))
        return num_known, -record.lines.start, len(record.cells)

    return max((r for r in records if r.lines.start not in inside_a_cell), key=score)


def _parse(head: list[str], separator: str) -> Iterator[_CsvRecord]:
    lines = (line.lstrip("\ufeff") for line in head)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    start = 0
    try:
        for cells in reader:
            stripped = [cell.strip(_BLANK) for cell in cells]
            yield _CsvRecord(stripped, separator, range(start, reader.line_num))
            start = reader.line_num
    except csv.Error as error:
        raise BrokenFileError(f"line {reader.line_num}: {error}; shorten the cell") from None


def _column_names(header: list[str], name: str) -> list[str]:
    columns = [cell or f"column {number}" for number, cell in enumerate(header, 1)]
    for first, second in itertools.pairwise(sorted(column.lower() for column in columns)):
        if first == second:
            raise UsageError(f"the header of {name} has {first!r} twice; rename one of them")
    return columns


def _lines(chunks: Iterator[str]) -> Iterator[str]:
    """Yield lines that end in a plain newline. Saving on Windows also changes those in a cell."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    pieces, size, number = list[str](), 0, 1
    for chunk in chunks:
        *complete, rest = newlines.decode(chunk).split("\n")
        for line in complete:
            yield "".join([*pieces, line, "\n"])
            pieces, size, number = [], 0, number + 1
        pieces.append(rest)
        size += len(rest)
        if size > MAX_ROW_CHARS:
            raise BrokenFileError(f"line {number} has over {MAX_ROW_CHARS:,} characters; remove it")
    yield "".join(pieces).rstrip("\x1a\x00")


def _bad_record(first_line: int, last_line: int, cause: str) -> RowError:
    if last_line > first_line:
        return RowError("bad_csv", f"lines {first_line} to {last_line}: {cause}")
    return RowError("bad_csv", f"line {first_line}: {cause}")
