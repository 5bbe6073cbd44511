"""What the tests on Slurm and on Ray share."""

import os

import hsdump
from support.data import token_rows, verify_strictly, write_jsonl
from support.models import tiny_model
from support.watching import file_stats

OWN_USER = ["--map-root-user"] if os.geteuid() else []
# Runs a command in a network namespace that has nothing but loopback.
ISOLATED = ["unshare", *OWN_USER, "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def with_system_programs():
    """An environment that also finds the programs which only root has on its PATH."""
    return os.environ | {"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}


def job_flags(folder, root, num_rows, engine="transformers"):
    """A unit holds about five rows."""
    rows = write_jsonl(folder / "rows.jsonl", token_rows(num_rows))
    flags = ["--model", tiny_model(), "--input-file", rows, "--output-dir", root]
    return [*map(str, flags), "--shard-size", "200KB", "--engine", engine]


def shards(root):
    """Each committed unit's file, as its inode and the time of its last change."""
    stats = {int(path.stem[5:]): path.stat() for path in (root / "shards").glob("unit-*")}
    return {unit: (stat.st_ino, stat.st_mtime_ns) for unit, stat in stats.items()}


def unfinished_shards(root):
    """The inodes of those that are being written. A commit keeps its file's inode."""
    return {stat.st_ino for stat in file_stats(root / ".partial").values() if stat.st_size > 2**20}


def assert_whole_and_right(root, num_rows):
    assert hsdump.open(root).ids == [row["id"] for row in token_rows(num_rows)]
    result = verify_strictly(root)
    assert result.faults == []
    assert result.num_conversations == num_rows and result.num_compared > 0
