"""engines/: a record of each kind of engine that has worked on a dump, with its proofs.

engine.json has only the first, which may have been of a release that recorded less.
"""

import contextlib
import re
from pathlib import Path

import xxhash

from hsdump.common.commit import commit_bytes, list_folder
from hsdump.common.errors import UsageError
from hsdump.store.dump.engine_record import EngineRecord
from hsdump.store.dump.names import ENGINES

_NAME = re.compile(r"[0-9a-f]{16}\.json")


def admit_engine(root: Path, record: EngineRecord) -> EngineRecord:
    """Check an engine against all before it, note it, and return the dump's own record."""
    first = record.claim(root)
    for earlier in logged_engines(root).values():
        if message := earlier.conflict(record, root):
            raise UsageError(message)
    log_engine(root, record)
    return first


def log_engine(root: Path, record: EngineRecord) -> None:
    kind = record.engine, sorted(record.conditions.items()), record.proofs and record.proofs.skipped
    path = root / ENGINES / f"{xxhash.xxh3_64_hexdigest(repr(kind).encode())}.json"
    if not path.exists():
        own = record.model_dump(include={"engine", "overrides", "conditions", "proofs"})
        commit_bytes(root, path, EngineRecord(**own).as_bytes())


def logged_engines(root: Path) -> dict[Path, EngineRecord]:
    found = {}
    for path in (root / ENGINES / n for n in list_folder(root / ENGINES) if _NAME.fullmatch(n)):
        with contextlib.suppress(ValueError, OSError):
            found[path] = EngineRecord.parse(path.read_bytes(), root)
    return found
