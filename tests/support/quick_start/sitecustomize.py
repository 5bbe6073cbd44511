"""Makes the processes that the tests start quicker, without changing what they compute.

vLLM's CPU build is made to fork its engine, as its GPU build does, which saves a fifth of a start.
It spawns, and imports everything again, because OpenMP's threads do not survive a fork. The tests
run it on one thread. Those that set KEEP_SPAWN start it unchanged.
"""

import gc
import os
import sys

gc.set_threshold(100_000)  # collecting takes a sixth of the time that importing vLLM does


def _multiply_in_float32():
    """Without bf16 instructions torch's own way is ten times slower. It too sums in float32."""
    import torch

    def linear(x, weight, bias=None, own=torch.nn.functional.linear):
        if x.dtype != torch.bfloat16 or x.numel() < 8 * x.shape[-1]:
            return own(x, weight, bias)
        return own(x.float(), weight.float(), None if bias is None else bias.float()).bfloat16()

    if not (torch.version.cuda or torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        torch.nn.functional.linear = linear


if "KEEP_SPAWN" not in os.environ and "hsdump_vllm.serve" in sys.orig_argv:
    from multiprocessing import context

    context._concrete_contexts["spawn"] = context._concrete_contexts["fork"]
    _multiply_in_float32()
