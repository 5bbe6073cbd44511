"""The servers under test: stock vLLM, vLLM's own connector, and `hsdump serve`."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from workloads import SHAPES, write_model

from hsdump.common.layers import resolve_layers
from hsdump.engines.vllm.plugin_setup import GPU_STEP_TOKENS

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from support.feeds import Feed, start_feed
from support.servers import free_port, launch

H100_MIB, DEFAULT_SHARE = 81559, 0.92


def card_mib() -> int:
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query))


def share_of_an_80_gb_card() -> float:
    """A larger card would flatter the ratio of KV caches, so it lends no more than an H100."""
    return DEFAULT_SHARE * min(1, H100_MIB / card_mib())


class Server:
    """`cache_gib` lets servers stand side by side; without it one takes what an H100 lends."""

    def __init__(
        self, work: Path, memory: Path, kind: str, shape: str, cache_gib: int | None
    ) -> None:
        self.kind, self.name = kind, f"{kind}-{shape}" + ("" if cache_gib else "-alone")
        self.model = write_model(work / shape, shape)
        self.depth, self.width = SHAPES[shape][:2]
        self.slow_flag = work / "slow"
        self.log = work / "logs" / f"{self.name}.log"
        self.args = args = ["--load-format", "dummy", "--skip-tokenizer-init"]
        args += ["--max-model-len", "33008" if shape == "8B" else "8208"]
        if cache_gib:
            args += [f"--kv-cache-memory-bytes={cache_gib << 30}", "--gpu-memory-utilization=0.01"]
        else:
            args += [f"--gpu-memory-utilization={share_of_an_80_gb_card():.4f}"]
        self.has_plugin, self.env = kind.startswith("hsdump"), {}
        if self.has_plugin:
            args += ["--no-final-state"] if kind == "hsdump-aux" else []
            paths = [str(Path(__file__).with_name("slow_disk")), os.getenv("PYTHONPATH")]
            self.env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
            self.env["SLOW_DISK"] = str(self.slow_flag)
        else:
            args += ["--max-num-batched-tokens", str(GPU_STEP_TOKENS), "--max-num-seqs", "256"]
            args += ["--no-enable-prefix-caching"] if kind == "plain" else []
            args += [] if kind == "plain" else self._connector(memory)

    def _connector(self, memory: Path) -> list[str]:
        layers = [*resolve_layers("eagle3", self.depth), self.depth]
        speculative = {
            "method": "extract_hidden_states",
            "num_speculative_tokens": 1,
            "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": layers}},
        }
        extra = {"allow_custom_save_path": True, "shared_storage_path": str(memory / "online")}
        transfer = {
            "kv_connector": "ExampleHiddenStatesConnector",
            "kv_role": "kv_producer",
            "kv_connector_extra_config": extra,
        }
        return [
            "--enable-prefix-caching",
            f"--speculative-config={json.dumps(speculative)}",
            f"--kv-transfer-config={json.dumps(transfer)}",
        ]

    def cache_tokens(self) -> int:
        found = re.findall(r"KV cache size: ([\d,]+) tokens", self.log.read_text())
        return int(found[-1].replace(",", ""))


@contextlib.contextmanager
def running(*servers: Server) -> Iterator[tuple[Server, ...]]:
    with contextlib.ExitStack() as stack:
        stack.callback(time.sleep, 2)  # the driver frees a killed process's memory a moment later
        for server in servers:
            server.log.parent.mkdir(exist_ok=True)
            options = {"plugin": server.has_plugin, "env": server.env, "log_file": server.log}
            server.live = stack.enter_context(launch(server.model, *server.args, **options))
        for server in servers:
            server.live.wait()
        yield servers


@contextlib.contextmanager
def feeding(server: Server, folder: Path, memory: str) -> Iterator[Feed]:
    """`hsdump feed` in front of a running server. It is not ready before `wait`."""
    feed = Feed(free_port())
    words = "--model", server.model, *server.live.flags, "--memory", memory, "--memory-dir", folder
    with server.log.with_name("feed.log").open("w") as log:
        feed.process = start_feed(feed.port, *words, stderr=log)
    try:
        yield feed
    finally:
        feed.process.terminate()
        feed.process.wait()
