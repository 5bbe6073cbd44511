"""Matching conversations by their input's name, and by a list of ids."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hsdump.common.errors import UsageError, first_line
from hsdump.common.terminal import log
from hsdump.common.text import decode
from hsdump.dataset.select.pool import Pool
from hsdump.store.dump.origins import without_sample_and_turn

# A generated row goes by its own file and id, and by those of the row that it answers.
SOURCE_COLUMNS = "file", "source"
ID_COLUMNS = "conversation_id", "id", "source_id"
SHOWN_NAMES = 10
SHOWN_CHARS = 80


def from_sources(pool: Pool, globs: Sequence[str], flag: str) -> np.ndarray:
    """Mark the conversations whose input matches a glob.

    A glob that matches nothing is refused, since a typo would keep what was to be left out.
    """
    files, sources = (pool.lines[name] for name in SOURCE_COLUMNS)
    names = pc.unique(pa.chunked_array([*sources.chunks, *files.chunks])).drop_null().to_pylist()
    matching = []
    for glob in globs:
        found = [name for name in names if _matches(name, glob)]
        if not found:
            more = f" and {len(names) - SHOWN_NAMES:,} more" if names[SHOWN_NAMES:] else ""
            raise UsageError(
                f"{flag} {glob!r} matches no input. They are {', '.join(names[:SHOWN_NAMES])}{more}"
            )
        matching += found
    return np.asarray(_is_in(files, matching) | _is_in(sources, matching))


def _matches(name: str, glob: str) -> bool:
    spellings = name, name.rstrip("/").rpartition("/")[2]
    return any(each == glob or fnmatchcase(each, glob) for each in spellings)


def listed_in(pool: Pool, path: Path) -> np.ndarray:
    """Mark the conversations whose id is in a file, with or without a merge's prefix."""
    lines = _read_lines(path)
    if not lines:
        raise UsageError(f"{path} is empty: write the ids into it, or drop --exclude-ids")
    wanted = [spelling for spellings in lines.values() for spelling in spellings]
    columns = [pool.lines[name] for name in ID_COLUMNS]
    if not all(part.has_origins for plan in pool.plans for part in plan.parts):
        columns.append(without_sample_and_turn(pool.lines["id"]))  # 0.1 kept no source_id
    prefixes = [member.id_prefix for member in pool.members]
    if any(prefixes):
        own = pa.array(prefixes).take(pool.lines["member"])
        columns += [pc.binary_join_element_wise(own, ids, "") for ids in columns]
    listed, found = np.zeros(len(pool), bool), set()
    for ids in columns:
        matches = _is_in(ids, wanted)
        listed |= matches
        found.update(ids.filter(matches).to_pylist())
    if unknown := [number for number, spellings in lines.items() if found.isdisjoint(spellings)]:
        example = f"line {unknown[0]}, {lines[unknown[0]][0][:SHOWN_CHARS]!r}"
        if not found:
            raise UsageError(
                f"no line of {path} is the id of a conversation here, such as {example}. "
                "--exclude-ids takes one id on each line, with no other column and no JSON"
            )
        log(
            f"warning: no conversation here has the id on {len(unknown):,} of the "
            f"{len(lines):,} lines of {path}. The first is {example}"
        )
    return listed


def _read_lines(path: Path) -> dict[int, list[str]]:
    """Map each line's number to its spellings: as it is, and without spaces or CSV quotes."""
    try:
        text = decode(path.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise UsageError(f"{path} is not text ({first_line(error)}): save it as UTF-8") from None
    lines = enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1)
    return {number: _spellings(line) for number, line in lines if line.strip()}


def _spellings(line: str) -> list[str]:
    bare = line.strip()
    is_quoted = len(bare) > 1 and bare[0] == bare[-1] == '"'
    return [line, bare[1:-1].replace('""', '"') if is_quoted else bare]


def _is_in(column: pa.ChunkedArray, values: Sequence[str]) -> np.ndarray:
    found: np.ndarray = pc.is_in(column, pa.array(values, pa.string())).to_numpy()
    return found
