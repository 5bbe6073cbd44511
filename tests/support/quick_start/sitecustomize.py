"""Makes vLLM's CPU build fork its engine, as its GPU build does, which saves a fifth of a start.

The CPU build spawns, and imports everything again, because OpenMP's threads do not survive a
fork. The tests run it on one thread. Those that set KEEP_SPAWN start it unchanged.
"""

import os
import sys

if "KEEP_SPAWN" not in os.environ and any(
    word.startswith("vllm.entrypoints.openai.") for word in sys.orig_argv
):
    from multiprocessing import context

    context._concrete_contexts["spawn"] = context._concrete_contexts["fork"]
