"""Engines of several ranks, on one GPU. `make test-gpu` names this file.

Each rank runs as a node of its own, with its own NCCL host id, since NCCL refuses two ranks of one
host on one GPU. The ranks take turns on it, so this shows what is right, and no speed. Starting is
what takes the time, so all the chosen layouts start side by side, and each test awaits its own.
"""

import contextlib
import json
from dataclasses import dataclass

import pytest
import torch

from hsdump.engines.vllm.flags import normalise
from hsdump.engines.vllm.topology import Topology
from support.data import assert_matches_transformers, dump_rows, random_tokens, token_rows
from support.models import tiny_model
from support.servers import SMALL_GPU_CACHE, launch

pytestmark = pytest.mark.vllm
START_SECONDS = 330
FIRST_PORT = 21000  # below the ports that the system hands out, of which the ranks take hundreds
LAYERS = "0,3,4,5"  # two stages meet at layer 4
STEP_TOKENS = 512
# The first row is dumped alone, and ends in a step of one token, as the full CUDA graphs take.
ROWS = token_rows(1, seed=2, lengths=(STEP_TOKENS + 1,) * 2)
ROWS += token_rows(12, lengths=(20, 900)) + token_rows(4, seed=1, prefix=random_tokens(200))

# vLLM sees that the nodes share memory, so every shortcut within one node is turned off.
AS_IF_APART = {
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_DEBUG": "WARN",
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "VLLM_PP_TRANSPORT": "nccl",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
    "KEEP_SPAWN": "1",
}
FLAGS = f"""--layers {LAYERS} --host-buffer 256MiB --skip-tokenizer-init --max-model-len 1024
    --max-num-seqs 8 --master-addr 127.0.0.1 --disable-custom-all-reduce""".split()
GPU_FLAGS = [*SMALL_GPU_CACHE, "--max-num-batched-tokens", STEP_TOKENS]
# The probe and the short test prompts replay the larger graphs.
GPU_FLAGS += ["--compilation-config", json.dumps({
    "cudagraph_capture_sizes": [2, 8, 64], "pass_config": {"fuse_allreduce_rms": False}
})]  # fmt: skip
# Every expert is used, since rounding makes a random router choose others.
SHAPES = {
    "llama": {"head_dim": 64},
    "qwen3_moe": {"head_dim": 64, "num_experts_per_tok": 4},
    "deepseek_v2": {"num_experts_per_tok": 4, "num_attention_heads": 16, "num_key_value_heads": 16},
}
EXPERTS = "--enable-expert-parallel --all2all-backend allgather_reducescatter"


@dataclass(frozen=True)
class Layout:
    family: str
    flags: str

    @property
    def model(self):
        return tiny_model(self.family, initializer_range=0.02, **SHAPES[self.family])


LAYOUTS = {
    "tensor": Layout("qwen3_moe", "-tp 2 --enable-expert-parallel"),
    "data": Layout("qwen3_moe", f"-dp 2 {EXPERTS}"),
    "tensor_and_data": Layout("qwen3_moe", f"-tp 2 -dp 2 {EXPERTS}"),
    "pipeline_dense": Layout("llama", "-pp 2"),
    "pipeline_experts": Layout("qwen3_moe", "-pp 2"),
    "pipeline_latent": Layout("deepseek_v2", "-pp 2"),
}


def start_nodes(name, folder, stack):
    """Launch the layout's nodes, which run until the stack closes. Their logs stay in `folder`."""
    layout = LAYOUTS[name]
    own = normalise(layout.flags.split())
    num_nodes, port = Topology.of(own).gpus, FIRST_PORT + 2 * list(LAYOUTS).index(name)
    flags = [*FLAGS, *own, "--nnodes", num_nodes, *GPU_FLAGS * torch.cuda.is_available()]
    flags += ["--master-port", port, "--data-parallel-rpc-port", port + 1]
    nodes = []
    for rank in range(num_nodes):
        role = ["--headless"] if rank else ["--api-server-count", 1]
        node = launch(
            layout.model,
            *(*flags, "--node-rank", rank, *role),
            env=AS_IF_APART | {"NCCL_HOSTID": f"{name}-{rank}"},
            log_file=folder / f"node-{rank}.log",
            channel_dir=folder / "channel",
        )
        nodes.append(stack.enter_context(node))
    return nodes


@pytest.fixture(scope="module")
def engines(request, tmp_path_factory):
    """By chosen layout: its nodes, its folder, and the stack that stops them."""
    items = (item for item in request.session.items if "engines" in item.fixturenames)
    with contextlib.ExitStack() as all_stacks:
        started = {}
        for name in (item.callspec.params["name"] for item in items):
            folder = tmp_path_factory.mktemp(name)
            stack = all_stacks.enter_context(contextlib.ExitStack())
            started[name] = start_nodes(name, folder, stack), folder, stack
        yield started


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_states_are_those_of_transformers(engines, name):
    (first, *others), folder, stack = engines[name]
    with stack:
        first.wait(START_SECONDS, others)
        options = first.options | {"layers": LAYERS, "max_seq_len": 1000, "shard_size": "2MiB"}
        options |= {"engine": "vllm", "max_restarts": 0}
        dump_rows(folder, ROWS, limit=1, **options)
        record = json.loads((folder / "dump" / "engine.json").read_text())
        print(name, record["engine"], record["proofs"] | {"known_state": "..."})
        assert (record["proofs"]["layer"] is not None) == name.startswith("pipeline")
        dump_rows(folder, ROWS, **options)
        assert_matches_transformers(folder / "dump", ROWS)
