"""The files that lie beside a JSONL output."""

import itertools
import os
from pathlib import Path
from typing import Any

from hsdump.common.commit import storage_errors
from hsdump.jobs.generate.rows import json_line
from hsdump.store.dump.ownership import require_own_file, starts_like


def journal_path(output: Path) -> Path:
    return output.with_name(f".{output.name}.journal")


def errors_path(output: Path) -> Path:
    return _beside(output, ".errors.jsonl")


def progress_path(output: Path) -> Path:
    return _beside(output, ".progress.jsonl")


def free_backup_path(output: Path) -> Path:
    paths = (output.with_name(f"{output.name}.{number}.bak") for number in itertools.count(1))
    return next(path for path in paths if not os.path.lexists(path))


def begins_with_key(line: bytes, key: str) -> bool:
    """Whether hsdump began this line. A kill cuts one short, and a power cut leaves zeros."""
    return starts_like(line.partition(b"\0")[0], b'{"%s":' % key.encode())


def require_own_lines(path: Path, *keys: str) -> None:
    """`keys` are the first two of each line, which users' own files are unlikely to share."""

    def is_own(line: bytes) -> bool:
        is_whole = line.endswith(b"}\n") and b"\0" not in line
        return begins_with_key(line, keys[0]) and (
            not is_whole or b',"%s":' % keys[1].encode() in line
        )

    require_own_file(path, lambda data: all(map(is_own, data.splitlines(keepends=True))))


def append_line(path: Path, value: Any) -> None:
    with storage_errors(path), path.open("ab") as file:
        file.write(json_line(value))


def _beside(output: Path, suffix: str) -> Path:
    return output.with_name(output.name.removesuffix(".jsonl") + suffix)
