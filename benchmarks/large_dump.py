"""Time, memory and file operations of `status`, `select` and a resume's start, on a huge dump.

    python benchmarks/large_dump.py [--conversations 1000000]

The dump is synthetic, at the Qwen3-8B shape with 2,000 tokens a conversation. It has a whole plan,
some failures, and for nine units in ten a shard with its stamp and index but no states. Each case
is a fresh process, timed with its imports. The resume is `hsdump run` up to
the point where the driver holds its first unit; no engine starts.

The goal for `select` is at most twice the time of `status`. A holdout reads the stored groups and
no token, so its time does not depend on the data. The merge is of the dump and a copy of its plan
whose groups all differ, which is the most that a merge can have to join.
"""

import argparse
import itertools
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

LENGTH, PER_UNIT, NUM_FAILURES = 2000, 32, 100
MODEL = {"model_type": "qwen3", "num_hidden_layers": 36, "hidden_size": 4096, "vocab_size": 151936}
PLAN_STATUS = "status before anything is dumped"
SELECTS = {
    "select": "",
    "select --sample": "--sample 10000",
    "select --holdout": "--holdout 0.05",
    "select, every flag": "--source *.jsonl --exclude-ids ids.txt --max-seq-len 4096 "
    "--sample 500000 --holdout 0.05",
    "select --holdout, merging two such dumps": "--holdout 0.05",
}


def flags(folder):
    names = {"--model": "model", "--input-file": "rows.jsonl", "--output-dir": "dump"}
    return [part for flag, name in names.items() for part in (flag, str(folder / name))]


def build(folder, count):
    """Plan one real row, then swap the part's tables for those of `count` conversations."""
    import numpy as np
    from safetensors.numpy import save_file

    from hsdump.cli.main import main
    from hsdump.store.containers.checksums import Stamp
    from hsdump.store.dump.engine_record import EngineRecord
    from hsdump.store.dump.folder import Dump, Failure
    from hsdump.store.dump.plan import Plan, part_folder
    from hsdump.store.states.conversation import contents_hash

    (folder / "model").mkdir()
    (folder / "model" / "config.json").write_text(json.dumps(MODEL))
    row = {"input_ids": list(range(LENGTH)), "loss_mask": [1] * LENGTH}
    (folder / "rows.jsonl").write_text(json.dumps(row))
    assert main(["plan", *flags(folder)]) == 0
    dump = Dump(folder / "dump")
    [part] = Plan(dump.root).parts
    num_units = count // PER_UNIT
    first_pending = num_units * 9 // 10
    # Sorting by tokens scatters the input's rows over the units.
    members = np.random.default_rng(0).permutation(count).reshape(num_units, PER_UNIT)
    part.num_conversations, part.num_units, part.counts = count, num_units, {"planned": count}
    hashes = [conversation(index).token_hash for index in range(count)]
    write_part(part_folder(dump.root, 0), part, members, hashes)
    write_groups(part_folder(dump.root, 0), count, seed=1)
    write_groups(part_folder(shutil.copytree(dump.root, folder / "copy"), 0), count, seed=2)
    (folder / "ids.txt").write_text("\n".join(map(id_of, range(0, count, 100))))
    (engine := EngineRecord(engine="none")).save(dump.root)

    dump.format.commit_path(0).parent.mkdir()
    failing = set(range(0, first_pending, first_pending // NUM_FAILURES)[:NUM_FAILURES])
    for unit, indexes in enumerate(members[:first_pending]):
        if unit in failing:
            dump.record_failure(int(indexes[0]), Failure(unit, "refused", "synthetic"))
            indexes = indexes[1:]
        held = [SimpleNamespace(id=id_of(index), token_hash=hashes[index]) for index in indexes]
        facts = {"stamp": str(Stamp(dump.settings.hash_for_stamps(engine), contents_hash(held)))}
        metadata = {"hsdump": json.dumps(facts)}
        save_file({"conversation_index": indexes}, dump.format.commit_path(unit), metadata)


def id_of(index):
    return f"{index:032x}"


def conversation(index):
    """Its first two tokens tell it from the others, and its last one ends a turn."""
    import numpy as np

    from hsdump.store.states.conversation import Conversation

    ids = np.zeros(LENGTH, np.int32)
    ids[0], ids[1], ids[-1] = *divmod(index, 2**16), 2**16
    return Conversation(index, id_of(index), ids, np.ones(LENGTH, np.uint8))


def write_part(folder, part, members, token_hashes):
    import numpy as np
    import pyarrow as pa

    from hsdump.prepare.plan.ledger import ROWS_PER_GROUP
    from hsdump.prepare.plan.part_files import parquet_writer, table_of, write_catalog
    from hsdump.store.dump import plan_part as layout

    for path in list(folder.iterdir()):
        path.unlink()
    (folder / layout.PART).write_text(part.model_dump_json())
    with parquet_writer(folder / layout.UNITS, layout.UNITS_SCHEMA) as writer:
        sizes = [(PER_UNIT, *[PER_UNIT * LENGTH] * 3)] * part.num_units
        writer.write_table(table_of(sizes, layout.UNITS_SCHEMA))
    with parquet_writer(folder / layout.LEDGER, layout.LEDGER_SCHEMA) as writer:
        for start in range(0, members.size, ROWS_PER_GROUP):
            rows = np.arange(start, min(start + ROWS_PER_GROUP, members.size))
            hashes = [os.urandom(16) for _ in rows]
            ids = pa.array(map(id_of, rows.tolist()))
            same = {"file": "rows.jsonl", "status": "planned"}
            same |= {"num_tokens": LENGTH, "num_trained": LENGTH}
            columns = {name: [same.get(name)] * len(rows) for name in layout.LEDGER_SCHEMA.names}
            columns |= {"row": rows, "index": rows, "id": ids, "conversation_id": ids}
            columns |= {"row_hash": hashes, "token_hash": token_hashes[start : rows[-1] + 1]}
            writer.write_table(pa.table(columns, layout.LEDGER_SCHEMA))
    write_catalog(folder, 0, (members.ravel().argsort() // PER_UNIT).astype(np.int32))
    for number, start in enumerate(range(0, len(members), part.units_per_file)):
        with parquet_writer(folder / layout.tokens_file(number), layout.TOKENS_SCHEMA) as writer:
            for unit in members[start : start + part.units_per_file].tolist():
                rows = [
                    (each.index, each.id, each.input_ids.tobytes(), each.loss_mask.tobytes())
                    for each in map(conversation, unit)
                ]
                writer.write_table(table_of(rows, layout.TOKENS_SCHEMA))


def write_groups(folder, count, seed):
    """Four conversations to a group, as after `generate --n 4`."""
    import numpy as np
    import pyarrow as pa

    from hsdump.store.dump.openings import scramble
    from hsdump.store.dump.origins import write_origins
    from hsdump.store.dump.plan_part import ORIGINS_SCHEMA

    numbers = np.arange(count, dtype=np.uint64)
    prompts, groups = scramble(numbers // 4), scramble(numbers // 4 + seed * count)
    openings = np.stack([prompts, scramble(numbers + 3 * count)], 1).view("V16").ravel().tolist()
    ids = [id_of(count + index // 4) for index in range(count)]
    columns = [groups, prompts, ["chats.jsonl"] * count, ids, openings, openings]
    write_origins(pa.table(columns, ORIGINS_SCHEMA), folder)


def child(case, folder):
    dump, operations = str(folder / "dump"), {"open": 0, "list": 0, "stat": 0}
    events = {"open": "open", "os.listdir": "list", "os.scandir": "list"}

    def count(kind, path):
        operations[kind] += str(path).startswith(dump)

    def counted_stat(path, *args, stat=os.stat, **kwargs):
        count("stat", path)
        return stat(path, *args, **kwargs)

    def report():
        usage = resource.getrusage(resource.RUSAGE_SELF)
        cpu, memory = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**10
        print(f"{cpu:.1f} s CPU, {memory:.0f} MiB, file operations {operations}", flush=True)
        os._exit(0)

    async def take_first_unit(driver, work):
        order = next(iter(work)).next_order(EngineRecord(engine="none"))
        assert len(order.conversations) == PER_UNIT
        report()

    sys.addaudithook(lambda event, args: event in events and count(events[event], args[0]))
    os.stat = counted_stat
    from hsdump.cli.main import main

    if case in ("status", PLAN_STATUS):
        assert main(["status", dump if case == "status" else str(folder / "copy"), "--json"]) == 0
        report()
    if case in SELECTS:
        os.chdir(folder)
        view = tempfile.mkdtemp(dir=folder)
        dumps = [dump, "copy"] if "merging" in case else [dump]
        assert main(["select", *dumps, "--output-dir", view, *SELECTS[case].split()]) == 0
        report()
    from hsdump.jobs.driver import Driver
    from hsdump.store.dump.engine_record import EngineRecord

    Driver.drive = take_first_unit
    main(["run", *flags(folder), "--engine", "transformers", "--ignore-free-space"])
    sys.exit("the run ended before its first unit")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conversations", type=int, default=1_000_000)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    count = args.conversations // PER_UNIT * PER_UNIT
    if args.child:
        case, folder = args.child
        return build(Path(folder), count) if case == "build" else child(case, Path(folder))
    print(f"{count:,} conversations in {count // PER_UNIT:,} units")
    with tempfile.TemporaryDirectory() as folder:
        times = {}
        for case in ("build", "status", PLAN_STATUS, *SELECTS, "resume"):
            argv = [
                sys.executable,
                __file__,
                "--conversations",
                str(count),
                "--child",
                case,
                folder,
            ]
            start = time.perf_counter()
            output = subprocess.check_output(argv, text=True).strip()
            if case != "build":
                wall, load = time.perf_counter() - start, os.getloadavg()[0]
                print(f"{case}: {wall:.1f} s wall at load average {load:.1f}\n{output}", flush=True)
                times[case] = wall, float(output.splitlines()[-1].split()[0])
        for case, peer in itertools.product(SELECTS, ("status", PLAN_STATUS)):
            wall, cpu = (own / base for own, base in zip(times[case], times[peer], strict=True))
            print(f"{case}: {wall:.2f} of {peer} by the clock, {cpu:.2f} by CPU time")


if __name__ == "__main__":
    main()
