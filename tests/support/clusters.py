"""What the tests on Slurm and on Ray share."""

import os

import hsdump
from hsdump.cli.main import main
from hsdump.store.replies.status import count_all, regeneration_of
from support.data import token_rows, verify_strictly, write_jsonl
from support.generation import read_lines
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


def regenerating_flags(folder, root):
    """Draws 240 and 80 prompts of two files. Replies are written few at a time, by real vLLM.

    Transformers dumps them, which spares each task a second start of vLLM.
    """
    flags = ["--model", tiny_model(), "--output-dir", root, "--shard-size", "100KB"]
    for seed, name in enumerate(("chat", "code")):
        rows = [{"id": r["id"], "input_ids": r["input_ids"]} for r in token_rows(400, seed)]
        flags += ["--input-file", write_jsonl(folder / f"{name}.jsonl", rows)]
    flags += ["--regenerate", "--sample", 320, "--weights", "3,1", "--max-tokens", 8]
    return list(
        map(str, [*flags, "--max-seq-len", 128, "--max-inflight", 2, "--engine", "transformers"])
    )


def num_answered(root):
    return count_all(regeneration_of(root)).final if regeneration_of(root) else 0


def assert_regenerated_once_and_dumped(root):
    lines = read_lines(root / "regenerated.jsonl")
    replies = {line["id"]: line["input_ids"] for line in lines}
    prompts = {row["id"]: row["input_ids"] for seed in (0, 1) for row in token_rows(400, seed)}
    assert len(lines) == len(replies) == 320
    assert all(ids[: len(prompts[name])] == prompts[name] != ids for name, ids in replies.items())
    dumped = [(item["conversation_id"], item["input_ids"].tolist()) for item in hsdump.open(root)]
    assert sorted(dumped) == sorted(replies.items())
    assert verify_strictly(root).faults == []
    assert main(["select", str(root), "--source", "code*", "--output-dir", f"{root}-code"]) == 0
    from_code = [name for name in replies if name.startswith("s1-")]
    assert sorted(hsdump.open(f"{root}-code").ids) == sorted(from_code) and len(from_code) == 80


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
