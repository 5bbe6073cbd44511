"""Finding files by a pattern. Python's own globs take a folder that fails just now for empty."""

import fnmatch
import os
import re
from collections.abc import Iterator
from pathlib import Path

from hsdump.common.outages import is_folder, is_taken, list_folder, unless_outage

_WILDCARD = re.compile(r"[*?\[]")


def is_pattern(name: str) -> bool:
    return bool(_WILDCARD.search(name))


def matching_in(folder: Path, pattern: str) -> list[Path]:
    """Return the folder's own entries that match, hidden ones too, in sorted order."""
    return [folder / name for name in fnmatch.filter(_names(str(folder)), pattern)]


def matching(pattern: str) -> Iterator[str]:
    """Yield the paths that a shell would: `**` is any depth, and only a dot matches a first dot."""
    if not is_pattern(pattern):
        if is_taken(pattern):
            yield pattern
        return
    above, last = os.path.split(pattern)
    for folder in matching(above) if is_pattern(above) else [above]:
        if last == "**":
            yield from _with_all_below(folder) if is_folder(folder or ".") else ()
        elif is_pattern(last):
            names = fnmatch.filter(_names(folder), last)
            shown = names if last.startswith(".") else filter(_is_visible, names)
            yield from (os.path.join(folder, name) for name in shown)
        elif is_taken(os.path.join(folder, last)):
            yield os.path.join(folder, last)


def _with_all_below(path: str) -> Iterator[str]:
    yield path
    if is_folder(path or "."):
        for name in filter(_is_visible, _names(path)):
            yield from _with_all_below(os.path.join(path, name))


def _is_visible(name: str) -> bool:
    return not name.startswith(".")


def _names(folder: str) -> list[str]:
    with unless_outage(OSError):  # as for a folder that this user may not list
        return list_folder(Path(folder))
    return []
