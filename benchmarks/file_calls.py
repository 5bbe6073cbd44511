"""The calls that one of 256 resuming workers makes on the shared folder, and their projection.

    python benchmarks/file_calls.py      # needs strace

It dumps a tiny model's states into 200 and into 2,000 shards, and generates as many units of
replies. Then strace follows a worker from its start to its exit, beside the reports and temporary
files of 255 others. It counts what goes to a metadata server: each call that names a path in the
folder, each 32 kB of a listing, and each sync or change of size. Reads, writes and `fstat` on an
open file are not counted.

A worker's share is 1/256 of the units, so a straight line through the two sizes gives its calls at
30,000. The goal is under a million for all 256. `status`, which reads every shard, is the peer.
"""

import contextlib
import io
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from hsdump.cli.main import main as hsdump
from hsdump.jobs.activity import WorkerReport
from hsdump.jobs.generate import plan as reply_plan
from support.data import token_rows, write_jsonl
from support.models import tiny_model
from support.stub_vllm import Stub

SIZES, PROJECTED, NUM_WORKERS, GOAL = (200, 2000), 30_000, 256, 1_000_000
TRACED = "%file,getdents64,fsync,fallocate,ftruncate"
ONCE = {"status", "regenerate: the last worker, which writes the output"}  # not run by each worker


def share(number):
    return "--num-shards", NUM_WORKERS, "--shard-id-step", NUM_WORKERS, "--shard-id-begin", number


def prepare(*words):
    """Run a command that is not counted. Without a PATH, `submit` finds no Slurm to ask."""
    with (
        open(os.devnull, "w") as nowhere,
        contextlib.redirect_stdout(nowhere),
        contextlib.redirect_stderr(io.StringIO()) as log,
        mock.patch.dict(os.environ, PATH=os.devnull),
    ):
        assert hsdump(list(map(str, words))) == 0, log.getvalue()


def count_calls(folder, *words, module="hsdump"):
    trace = folder.with_suffix(".trace")
    strace = "strace", "-f", "-y", "--seccomp-bpf", "-o", trace, "-e", f"trace={TRACED}"
    command = map(str, [*strace, sys.executable, "-m", module, *words])
    done = subprocess.run(list(command), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    calls = (line for line in trace.read_text().splitlines() if re.search(f'["<]{folder}', line))
    return sum(not re.search(r"resumed>|AT_EMPTY_PATH|execve\(|, \"\", ", line) for line in calls)


def add_other_workers(root):
    """Each has a report, and two files on their way."""
    for name in ".workers", ".partial":
        (root / name).mkdir(exist_ok=True)
    report = WorkerReport(
        name="other", written_at=0, starting=False, tokens_per_second=0, bytes_per_second=0
    )
    for number in range(NUM_WORKERS - 1):
        (root / ".workers" / f"{number:016x}").write_text(report.model_dump_json())
        for file in range(2):
            (root / ".partial" / f"{number:08x}-1-{file:012x}.tmp").touch()


def dump_cases(folder, rows, num_units):
    root = folder / "dump"
    flags = "--model", tiny_model(), "--input-file", rows, "--output-dir", root, "--shard-size", 1
    flags += "--engine", "transformers", "--skip-proofs"
    prepare("run", *flags)
    shards = sorted((root / "shards").iterdir())
    assert len(shards) == num_units
    add_other_workers(root)
    yield "status", count_calls(folder, "status", root)
    yield "dump: its share is all there", count_calls(folder, "run", *flags, *share(0))
    for path in shards[::NUM_WORKERS]:
        path.unlink()
    yield "dump: its share is all to do", count_calls(folder, "run", *flags, *share(0))
    for path in shards[::NUM_WORKERS]:
        path.unlink()
    prepare("submit", *flags, "--tasks", 1, "--dry-run")
    (job_file,) = (root / "submissions").iterdir()
    task = count_calls(folder, job_file, 0, module="hsdump.jobs.launchers.slurm_task")
    yield "dump: the same as a Slurm task", task
    assert all(map(Path.exists, shards))


def reply_cases(folder, rows, num_units):
    output = folder / "replies.jsonl"
    with Stub(str(tiny_model())).serving() as stub:
        line = "generate", "--input-file", rows, "-o", output, "--base-url", stub.url
        with mock.patch.object(reply_plan, "UNIT_ROWS", 1):  # or it would take 500,000 rows
            prepare(*line, "--num-shards", NUM_WORKERS, "--shard-id-begin", 2)
        add_other_workers(folder / ".replies.jsonl.replies")
        yield "regenerate: its share is all to do", count_calls(folder, *line, *share(0))
        last = count_calls(folder, *line, *share(1))
        yield "regenerate: the last worker, which writes the output", last
    assert len(output.read_text().splitlines()) == num_units


def main():
    if not shutil.which("strace"):
        sys.exit("install strace")
    os.environ["OMP_NUM_THREADS"] = "1"
    counts = {}
    for num_units in SIZES:
        with tempfile.TemporaryDirectory() as name:
            (folder := Path(name, "shared")).mkdir()
            rows = write_jsonl(Path(name, "rows.jsonl"), token_rows(num_units, lengths=(12, 16)))
            for cases in dump_cases, reply_cases:
                for case, count in cases(folder, rows, num_units):
                    print(f"{num_units:,} units, {case}: {count:,}", file=sys.stderr)
                    counts.setdefault(case, []).append(count)
    print(f"| Calls at | {SIZES[0]:,} | {SIZES[1]:,} | {PROJECTED:,} | In all | Of `status` |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    projected = {
        case: large + (large - small) * (PROJECTED - SIZES[1]) / (SIZES[1] - SIZES[0])
        for case, (small, large) in counts.items()
    }
    totals = {case: n * (1 if case in ONCE else NUM_WORKERS) for case, n in projected.items()}
    for case, (small, large) in counts.items():
        cells = [f"{n:,.0f}" for n in (small, large, projected[case], totals[case])]
        print(f"| {case} | {' | '.join(cells)} | {projected[case] / projected['status']:.3f} |")
    sys.exit(max(totals.values()) >= GOAL and f"The goal of {GOAL:,} calls is missed.")


if __name__ == "__main__":
    main()
