"""Checking a folder of a trainer's files that has no plan to compare them with."""

from collections import Counter
from pathlib import Path

from hsdump.common.tasks import check_all
from hsdump.dataset.folder_source import FolderSource
from hsdump.dataset.verify.options import VerifyOptions
from hsdump.dataset.verify.repair import set_aside
from hsdump.dataset.verify.result import VerifyResult
from hsdump.store.states.findings import Findings, check_values
from hsdump.store.states.stored import Stored


def check_folder(source: FolderSource, options: VerifyOptions, result: VerifyResult) -> None:
    def check(position: int) -> tuple[Findings, str | None]:
        findings, path = Findings(num_conversations=1), source.root / source.files.names[position]
        with findings.checking(path):
            findings.num_bytes = path.stat().st_size
            stored = source.read(position)
            check_values(stored, None)
            return findings, _describe(stored)
        return findings, None

    damaged: list[Path] = []
    kinds, first_of_kind = Counter[str](), dict[str, Path]()
    outcomes = check_all(check, range(len(source)), options.workers, "file")
    for name, (findings, kind) in zip(source.files.names, outcomes, strict=True):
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
    result.faults += source.files.listing_faults()
    if not len(source):
        result.faults.append(f"{source.root} holds no conversation")
    result.repairable = any(path.exists() for path in damaged)
    if options.repair:
        result.set_aside += set_aside(source.root, damaged)


def _describe(stored: Stored) -> str:
    """Describe a file's states. All files of a folder must have the same description."""
    final = "no last state"
    if stored.pre is not None:
        final = "a last state before the norm"
    elif stored.post is not None:
        final = "a last state after the norm"
    _, count, width = stored.aux.shape
    return f"{count} layers of width {width} in {stored.dtype}, {final}"
