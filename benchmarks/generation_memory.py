"""Peak memory of `hsdump generate` and `hsdump batch` on ten times the rows, as a ratio.

    python benchmarks/generation_memory.py [--rows 100000]

The server is the tests' stand-in, which answers at once. The rows are token ids, so that no
tokenizer's memory hides a leak.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.generation import Command, request
from support.stub_vllm import Stub

PROMPT = list(range(100))
ROWS = {
    "generate": lambda at: {"id": at, "input_ids": PROMPT},
    "batch": lambda at: request(at, prompt=PROMPT),
}


def peak_megabytes(command, name, count, url):
    with command.input.open("w") as file:
        file.writelines(json.dumps(ROWS[name](at)) + "\n" for at in range(count))
    arguments = command.arguments(name, "--base-url", url, "--overwrite", "--max-inflight", 64)
    process = subprocess.Popen([sys.executable, "-m", "hsdump", *arguments], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"hsdump {name} failed")
    return usage.ru_maxrss * 1024 / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=100_000)
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as folder, Stub(folder).serving() as stub:
        Path(folder, "config.json").write_text("{}")
        command = Command(Path(folder))
        for name in ROWS:
            short, long = (peak_megabytes(command, name, n, stub.url) for n in (rows // 10, rows))
            print(
                f"{name:9} {rows // 10:,} rows: {short:.1f} MB; "
                f"{rows:,} rows: {long:.1f} MB; ratio {long / short:.2f}"
            )


if __name__ == "__main__":
    main()
