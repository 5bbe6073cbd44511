"""Stock vLLM servers for all GPUs of a machine, set up to generate as fast as the GPUs allow."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from hsdump.common.errors import UsageError
from hsdump.common.model_facts import read_model_facts
from hsdump.common.options import ModelOptions
from hsdump.common.tasks import num_cores
from hsdump.engines.selection import CORES_PER_FRONT_END, gpu_groups, log_files, visible_gpus
from hsdump.engines.vllm.command import cpu_build
from hsdump.engines.vllm.flags import flag_value, without_flag
from hsdump.engines.vllm.nodes import Node, server_kind
from hsdump.engines.vllm.options import ServerOptions
from hsdump.engines.vllm.owned import OwnedServer
from hsdump.engines.vllm.topology import Topology

MAX_FRONT_ENDS = 4  # for each rank. One costs about as much for each token as the scheduler does.
# An engine's scheduler is one Python thread, and cannot keep a GPU busy with a model this small.
SMALL_PARAMETERS = 500_000_000
CORES_PER_ENGINE, MAX_ENGINES_PER_GPU, LARGE_GPU_BYTES = 4, 3, 40e9
GRAPHED_REQUESTS = 512  # vLLM has CUDA graphs for steps of up to this many tokens
_CACHE_BYTES = "--kv-cache-memory-bytes"


def stock_servers(
    model: ModelOptions,
    options: ServerOptions,
    log_folder: Path,
    *,
    num_engines: int | None = None,
    default_args: Sequence[str] = (),
    may_share_gpus: bool = False,
    node: Node | None = None,
) -> list[OwnedServer]:
    """Set up a server for each group of GPUs, without starting it.

    With `may_share_gpus` and no `num_engines`, a small model gets several servers on each GPU.
    """
    flags, gpus = options.vllm_flags, [] if cpu_build() else visible_gpus()
    topology = Topology.of(flags)
    size = topology.gpus_per_node
    groups = gpu_groups(gpus, size, 1 if node else num_engines)
    cores = num_cores() * size // len(gpus) if gpus and not node else 0
    copies = min(cores // CORES_PER_ENGINE, MAX_ENGINES_PER_GPU)
    defaults = list(default_args)
    shares = may_share_gpus and not num_engines and size == 1 and copies > 1 and _is_small(model)
    cache = _cache_bytes(flags) if shares else None
    if cache:
        groups, cores = groups * copies, cores // copies
        # A given size spares each engine the measuring of memory, which the others disturb.
        flags = [*without_flag(flags, _CACHE_BYTES), _CACHE_BYTES, str(cache // copies)]
        options = options.model_copy(update={"vllm_args": flags})
        defaults += ["--gpu-memory-utilization", "0.02", "--max-num-seqs", str(GRAPHED_REQUESTS)]
    front_ends = min(cores // CORES_PER_FRONT_END, MAX_FRONT_ENDS * topology.data)
    if front_ends > topology.data:  # vLLM starts one for each rank by itself
        defaults += ["--api-server-count", str(front_ends)]
    return [
        server_kind(node)(
            model,
            options,
            default_args=defaults,
            required_args=[],
            env={"CUDA_VISIBLE_DEVICES": ",".join(group)} if group else {},
            log_file=log_file,
        )
        for group, log_file in zip(groups, log_files(log_folder, "vllm-generate"), strict=False)
    ]


def _is_small(model: ModelOptions) -> bool:
    with contextlib.suppress(UsageError):
        facts = read_model_facts(model)
        return 12 * facts.num_layers * facts.hidden_size**2 <= SMALL_PARAMETERS
    return False


def _cache_bytes(flags: Sequence[str]) -> int | None:
    """Return the KV cache for all engines on one GPU, or None if it should not be shared."""
    given = flag_value(flags, _CACHE_BYTES)
    if given is not None or flag_value(flags, "--gpu-memory-utilization") is not None:
        return int(given) if given and given.isdecimal() else None
    import torch

    total = torch.cuda.get_device_properties(0).total_memory
    return total // 2 if total >= LARGE_GPU_BYTES else None
