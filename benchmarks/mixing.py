"""How the time and memory of mixing and planning grow with the rows.

    python benchmarks/mixing.py                       # 20,000 and 200,000 rows
    python benchmarks/mixing.py --rows 1000000 10000000 --cases "sample 1,000"

The rows lie in two files, which are mixed 3 to 1 without duplicates. Each case runs in a fresh
process and is timed after its imports, as in planning.py.
"""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

from hsdump.common.tasks import num_cores
from planning import measure, ratios, write_chats

MIX = {"weights": "3,1", "drop_duplicates": True, "ids_per_source": True}
CASES = {
    "every row": lambda rows, words: {"drop_duplicates": True, "ids_per_source": True},
    "sample a half": lambda rows, words: MIX | {"sample": rows // 2},
    "token budget": lambda rows, words: MIX | {"token_budget": rows * words},
    "sample 1,000": lambda rows, words: MIX | {"sample": 1000},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, nargs="+", default=[20_000, 200_000])
    parser.add_argument("--words", type=int, default=20, help="mean words in a turn")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    smallest = {}
    for rows in args.rows:
        print(f"\n{rows:,} rows on {num_cores()} cores, load average {os.getloadavg()[0]:.1f}")
        with tempfile.TemporaryDirectory() as folder:
            paths, dump = [Path(folder, f"{name}.jsonl") for name in "ab"], Path(folder, "dump")
            for seed, path in enumerate(paths):
                write_chats(path, tokenizer, rows // 2, args.words, seed)
            for case in args.cases:
                flags = CASES[case](rows, args.words) | {"input_file": list(map(str, paths))}
                result = measure(case, args.model, paths[0], dump, **flags)
                shutil.rmtree(dump)
                if smallest.setdefault(case, result) is not result:
                    growth = ratios([(result, smallest[case])], ["wall", "CPU", "memory"])
                    print(f"  growth for {rows / args.rows[0]:g} times the rows: {growth}")


if __name__ == "__main__":
    main()
