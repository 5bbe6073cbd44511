"""The rows of CSV and TSV files. A cell is text, whatever it looks like."""

import csv
import io
import itertools
from collections.abc import Collection, Iterator

from hsdump.common.errors import UsageError
from hsdump.common.terminal import log
from hsdump.prepare.rows.conversation import RowError
from hsdump.prepare.rows.records import MAX_ROW_CHARS, Payload
from hsdump.prepare.rows.text_stream import StreamDamage

_SEPARATORS = ",\t;|"
_MOST_TITLE_LINES = 20
_MOST_HEADER_CHARS = 2**16
_BLANK = " \t\xa0\ufeff\x1a\x00"


def table_rows(chunks: Iterator[str], name: str, known: Collection[str]) -> Iterator[Payload]:
    """`known` has column names, by which the header is told from titles above it."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    lines = _lines(chunks)
    try:
        for blanks, first in enumerate(lines):
            if first.strip(_BLANK + _SEPARATORS + "\n"):
                yield from _rows(itertools.chain([first], lines), blanks, name, known)
    except StreamDamage as damage:
        yield _bad(f"the file is cut or corrupt ({damage}), and any rows from here on are lost")


def _rows(
    lines: Iterator[str], offset: int, name: str, known: Collection[str]
) -> Iterator[Payload]:
    head = list(itertools.islice(lines, _MOST_TITLE_LINES + 1))
    at, separator = _find_header(head, known)
    if at:
        log(f"{name}: the header is on line {offset + at + 1}, and what is above it is passed over")
    reader = csv.reader(
        itertools.chain(head[at + 1 :], lines),
        delimiter=separator,
        skipinitialspace=separator + " " in head[at],
        strict=True,
    )
    header = _cells(head[at], separator)
    columns = _column_names(header, name)
    offset += at + 1
    while True:
        start = offset + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            place = _place(start, offset + reader.line_num)
            yield _bad(f"{place}: {error}; quote the whole cell, and double each quote inside it")
            continue
        if cells is None:
            return
        bare = [cell.strip(_BLANK) for cell in cells]
        if not any(bare) or bare == header:  # joined files repeat their header
            continue
        if any(bare[len(header) :]) or any(header[len(cells) :]):
            yield _bad(
                f"{_place(start, offset + reader.line_num)}: {len(cells)} cells under a header of "
                f"{len(header)}; quote each cell that holds {separator!r} or a line break"
            )
        else:
            yield {column: cell for column, cell in zip(columns, cells, strict=False) if cell}


def _find_header(head: list[str], known: Collection[str]) -> tuple[int, str]:
    """The first line with the most known names, and the separator that gives those."""

    def merit(candidate: tuple[int, str]) -> tuple[int, int, int]:
        at, separator = candidate
        cells = _cells(head[at], separator)
        return len({cell.lower() for cell in cells}.intersection(known)), -at, len(cells)

    return max(itertools.product(range(len(head)), _SEPARATORS), key=merit)


def _cells(line: str, separator: str) -> list[str]:
    text = line[:_MOST_HEADER_CHARS].lstrip("\ufeff")
    cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
    return [cell.strip(_BLANK) for cell in cells]


def _column_names(header: list[str], name: str) -> list[str]:
    columns = [cell or f"column {number}" for number, cell in enumerate(header, 1)]
    lowered = sorted(column.lower() for column in columns)
    if twice := [first for first, second in itertools.pairwise(lowered) if first == second]:
        raise UsageError(f"the header of {name} has {twice[0]!r} twice; rename one of them")
    return columns


def _lines(chunks: Iterator[str]) -> Iterator[str]:
    """Every line end reads as a newline, also in a cell, as saving on Windows changes those too."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    pieces, size = list[str](), 0
    for chunk in chunks:
        *ended, rest = newlines.decode(chunk).split("\n")
        for line in ended:
            yield "".join([*pieces, line, "\n"])
            pieces, size = [], 0
        pieces.append(rest)
        if (size := size + len(rest)) > MAX_ROW_CHARS:
            raise StreamDamage(f"a line has over {MAX_ROW_CHARS:,} characters")
    yield "".join(pieces).rstrip("\x1a\x00")


def _place(first: int, last: int) -> str:
    return f"line {first}" if last <= first else f"lines {first} to {last}"


def _bad(detail: str) -> RowError:
    return RowError("bad_csv", detail)
