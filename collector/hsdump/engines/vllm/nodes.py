"""One engine across a Slurm job's nodes, which start, fail and restart together.

Each time the first node starts vLLM, it writes `start-N` to a shared folder. The other nodes then
start theirs, and write `down-N-RANK` if it exits. Files, unlike `srun`, work inside a container.
"""

import asyncio
import contextlib
import os
import shutil
import socket
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from hsdump.common.commit import make_folder, storage_errors
from hsdump.common.errors import UsageError
from hsdump.common.listening import address_towards, is_loopback
from hsdump.common.outages import list_folder
from hsdump.engines.vllm.owned import OwnedServer

POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Node:
    rank: int
    folder: Path  # shared by the engine's nodes, and new at each requeue


class _Start(BaseModel):
    address: str
    port: int
    data_parallel_port: int

    def flags(self, rank: int) -> list[str]:
        ports = "--master-port", self.port, "--data-parallel-rpc-port", self.data_parallel_port
        return [str(word) for word in ("--node-rank", rank, "--master-addr", self.address, *ports)]


class FirstNodeServer(OwnedServer):
    def __init__(self, node: Node, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._shared, self._num_starts, self._report = node.folder, 0, ""
        make_folder(node.folder)
        self.env["VLLM_HOST_IP"] = os.getenv("VLLM_HOST_IP") or _own_address()

    async def __aexit__(self, *_: object) -> None:
        try:
            await super().__aexit__()
        finally:
            shutil.rmtree(self._shared, ignore_errors=True)  # this tells the other nodes to stop

    def _spawn(self, more_flags: Sequence[str] = ()) -> None:
        address = self.env["VLLM_HOST_IP"]
        with socket.create_server((address, 0)) as one, socket.create_server((address, 0)) as two:
            ports = one.getsockname()[1], two.getsockname()[1]
        start = _Start(address=address, port=ports[0], data_parallel_port=ports[1])
        self._num_starts, self._report = self._num_starts + 1, ""
        with storage_errors(self._shared):
            _post(self._shared / f"start-{self._num_starts:06d}", start.model_dump_json())
        super()._spawn(start.flags(0))
        watched = self._process, f"down-{self._num_starts:06d}-"
        threading.Thread(target=self._end_with_any_node, args=watched, daemon=True).start()

    def _end_with_any_node(self, process: Any, prefix: str) -> None:
        """Kill this node's vLLM as soon as another node reports that its own is down."""
        while process.poll() is None:
            time.sleep(POLL_SECONDS)
            with contextlib.suppress(OSError):
                for name in list_folder(self._shared):
                    if name.startswith(prefix) and process.poll() is None:
                        self._report = (self._shared / name).read_text()
                        process.kill()

    def _with_log(self, what: str) -> str:
        return self._report or super()._with_log(what)


class OtherNodeServer(OwnedServer):
    def __init__(self, node: Node, *args: Any, required_args: Sequence[str], **kwargs: Any) -> None:
        super().__init__(*args, required_args=[*required_args, "--headless"], **kwargs)
        self._node = node

    async def follow(self) -> None:
        """Run vLLM whenever the first node does. Return once that node is done."""
        folder, current, is_up = self._node.folder, "", False
        while (names := list_folder(folder)) or not current:
            latest = max((name for name in names if name.startswith("start-")), default="")
            if latest > current:
                self._stop()
                start = _Start.model_validate_json((folder / latest).read_bytes())
                self.env["VLLM_HOST_IP"] = address_towards(start.address)
                self._spawn([*start.flags(self._node.rank), "--api-server-count", "0"])
                current, is_up = latest, True
            elif is_up and self._process.poll() is not None:
                is_up, rank = False, self._node.rank
                report = f"on node {rank} ({socket.gethostname()}) {self._explain('has stopped')}"
                with contextlib.suppress(OSError):  # the first node may be done
                    _post(folder / f"{current.replace('start', 'down')}-{rank}", report)
            await asyncio.sleep(POLL_SECONDS)


def server_kind(node: Node | None) -> Callable[..., OwnedServer]:
    """Return the class of a server on this node of an engine, or of one on a single node."""
    return partial(OtherNodeServer if node.rank else FirstNodeServer, node) if node else OwnedServer


def _post(path: Path, text: str) -> None:
    (temp := path.with_name(f".{path.name}")).write_text(text)
    temp.replace(path)


def _own_address() -> str:
    """Return the address at which the other nodes reach this one."""
    name, remedy = socket.gethostname(), "set VLLM_HOST_IP in --setup"
    try:
        address = socket.gethostbyname(name)
    except OSError:
        raise UsageError(f"this node's name has no address: {remedy}") from None
    if is_loopback(address):  # the other nodes would call themselves
        raise UsageError(f"the other nodes cannot reach {name} at {address}: {remedy}")
    return address
