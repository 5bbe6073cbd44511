"""Show that this checkout and a released commit write the same dumps, and resume each other's.

    python scripts/compare_release.py [COMMIT] [--fixtures FILE.tar.xz]

For each format and dtype, both dump one input in full and in half, and then finish the other's
half, unless its format's version is too new. Every file of states must be the same, byte for
byte, apart from its stamp; across versions, every tensor that both have. It needs the commit in
git's history.
"""

import argparse
import io
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from support.releases import (  # noqa: E402
    CASES,
    dump_case,
    format_version,
    state_bytes,
    unstamped,
    version_1_tensors,
)


def stage(work: Path, side: str, step: str) -> None:
    """In a process that has imported one side's hsdump."""
    import hsdump

    assert Path(hsdump.__file__).is_relative_to(work / "code") == (side == "released")
    other = "checkout" if side == "released" else "released"
    for case in CASES:
        ours, theirs = (work / name / case / "half" for name in (side, other))
        if step == "begin":
            assert dump_case(work, work / side / case / "whole", case).status.pending == 0
            assert dump_case(work, ours, case, half=True).status.pending
        elif format_version(theirs) <= format_version(ours):
            root = shutil.copytree(theirs, work / side / case / "resumed")
            assert dump_case(work, root, case).status.pending == 0
            for made in (root, work / other / case / "whole"):
                assert hsdump.verify(made, reference=True).faults == [], made


def prepare(work: Path, commit: str) -> None:
    from support.data import random_tokens, token_rows, write_jsonl
    from support.models import tiny_model

    archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit, "collector"])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(work / "code", filter="data")
    shutil.copytree(tiny_model(hidden_size=8, intermediate_size=8), work / "model")
    write_jsonl(work / "rows.jsonl", token_rows(4, lengths=(3, 5), prefix=random_tokens(8)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("commit", nargs="?", default="9b72844")
    parser.add_argument("--fixtures", type=Path, help="Also pack the release's dumps into this.")
    parser.add_argument("--stage", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.stage:
        stage(Path(args.stage[0]), *args.stage[1:])
        return 0
    with tempfile.TemporaryDirectory(prefix="release-") as name:
        prepare(work := Path(name), args.commit)
        for step in ("begin", "resume"):
            for side, code in ("released", work / "code"), ("checkout", ROOT):
                env = os.environ | {"PYTHONPATH": str(code / "collector"), "TQDM_DISABLE": "1"}
                subprocess.run(
                    [sys.executable, __file__, "--stage", work, side, step], env=env, check=True
                )
        differing = 0
        for case in CASES:
            first = work / "released" / case / "whole"
            others = [*work.glob(f"checkout/{case}/whole"), *work.glob(f"*/{case}/resumed")]
            same = len(others) >= 2 and all(_are_same(first, other) for other in others)
            print(f"{case:24} {len(others) + 1} dumps: {'the same' if same else 'DIFFERENT'}")
            differing += not same
        if args.fixtures:
            _pack(work, args.fixtures)
    return int(bool(differing))


def _are_same(one: Path, other: Path) -> bool:
    is_one_version = format_version(one) == format_version(other)

    def view(data: bytes) -> object:
        is_torch_file = data.startswith(b"PK")  # these are the same in every version
        return unstamped(data) if is_one_version or is_torch_file else version_1_tensors(data)

    files = [{name: view(data) for name, data in state_bytes(r).items()} for r in (one, other)]
    return bool(files[0]) and files[0] == files[1]


def _pack(work: Path, target: Path) -> None:
    def wanted(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        return None if Path(member.name).name == "resumed" else member

    with tarfile.open(target, "w:xz") as archive:
        for name in ("model", "rows.jsonl", "released"):
            archive.add(work / name, name, filter=wanted)


if __name__ == "__main__":
    sys.exit(main())
