"""`hsdump score` for the tiny drafters of drafters.py."""

import json

MAX_TOKENS = 64
FLOAT32, BF16 = ("--dtype", "float32"), ("--dtype", "bfloat16")
SMALL_CACHE = "--kv-cache-memory-bytes", 64 << 20


def run_score(run, folder, *words, vllm=(), status=0):
    """Give all that the command printed or, with --json, its object."""
    own = ["--max-tokens", MAX_TOKENS, "--engine", "transformers"]
    own += ["--sample", 32, "--", *vllm, *SMALL_CACHE] if vllm else []
    output = run(folder, "hsdump", "score", *words, *own, status=status)
    if "--json" not in words:
        return output
    return json.loads(output[output.index('{"conversations"') :].splitlines()[0])
