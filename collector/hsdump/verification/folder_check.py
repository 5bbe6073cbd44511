"""Checking a folder of a trainer's files that has no plan to compare them with."""

from collections import Counter
from pathlib import Path

from hsdump.core.errors import DamagedError
from hsdump.files.checksums import check_file
from hsdump.formats.speculators_rows import PUBLISHED
from hsdump.reading.folder_source import FolderSource
from hsdump.states.stored import Stored
from hsdump.states.values import check_values
from hsdump.verification.findings import Findings, check_all
from hsdump.verification.options import VerifyOptions
from hsdump.verification.repair import set_aside
from hsdump.verification.result import VerifyResult


def check_folder(source: FolderSource, options: VerifyOptions, result: VerifyResult) -> None:
    def check(position: int) -> tuple[Findings, str | None]:
        findings, path = Findings(num_conversations=1), source.root / source.names[position]
        with findings.checking(path):
            findings.num_bytes = path.stat().st_size
            check_file(path, foreign=True)
            stored = source.read(position)
            _check_tokens(stored)
            check_values(stored, None)
            return findings, _describe(stored)
        return findings, None

    damaged: list[Path] = []
    kinds, first_of_kind = Counter[str](), dict[str, Path]()
    outcomes = check_all(check, range(len(source)), options.workers, "file")
    for name, (findings, kind) in zip(source.names, outcomes, strict=True):
        result.num_conversations += findings.num_conversations
        result.num_bytes += findings.num_bytes
        result.faults += findings.faults
        damaged += findings.damaged
        if kind:
            kinds[kind] += 1
            first_of_kind.setdefault(kind, source.root / name)
    for kind, count in kinds.most_common()[1:]:
        more = f" and {count - 1:,} more" if count > 1 else ""
        usual = kinds.most_common(1)[0][0]
        result.faults.append(f"{first_of_kind[kind]}{more}: {kind}, but most files have {usual}")
    result.faults += _listing_faults(source)
    result.repairable = any(path.exists() for path in damaged)
    if options.repair:
        result.set_aside += set_aside(source.root, damaged)


def _check_tokens(stored: Stored) -> None:
    assert stored.loss_mask is not None
    if stored.input_ids.min() < 0:
        raise DamagedError(f"{stored.path} has a negative token id")
    if not ((stored.loss_mask == 0) | (stored.loss_mask == 1)).all():
        raise DamagedError(f"{stored.path} has mask values other than 0 and 1")


def _describe(stored: Stored) -> str:
    """What all files of a folder must share."""
    final = "a last state after the norm" if stored.post is not None else "no last state"
    final = "a last state before the norm" if stored.pre is not None else final
    _, count, width = stored.aux.shape
    return f"{count} layers of width {width} in {str(stored.dtype).removeprefix('torch.')}, {final}"


def _listing_faults(source: FolderSource) -> list[str]:
    names = set(source.names)
    faults = [
        f"{source.root / name} is also there as .gz, so the trainer would read it twice"
        for name in source.names
        if f"{name}.gz" in names
    ]
    if source.format == "speculators":
        files = sorted((source.root / PUBLISHED).glob("*.safetensors"))
        faults += [f"{p} has no Arrow row" for p in files if f"{PUBLISHED}/{p.name}" not in names]
    if not names:
        faults.append(f"{source.root} holds no conversation")
    return faults
