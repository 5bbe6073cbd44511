"""Live states, delivered to a DataLoader that is set up as speculators sets up its own."""

import fcntl
import json
import multiprocessing
import os
import time
import urllib.request
from pathlib import Path

import numpy as np
import torch
from contestants import Pass
from fleet import Server
from safetensors.torch import load_file
from torch.utils.data import DataLoader, Dataset
from workloads import Workload

import hsdump
from hsdump.dataset.dataset import DumpDataset
from hsdump.dataset.dump_source import DumpSource
from hsdump.training.trainers.speculators import to_sample

WORKERS, PREFETCH, BATCH_TOKENS, LOCK_POLL_SECONDS = 12, 4, 8192, 0.1
_KEYS = "input_ids", "hidden_states", "verifier_last_hidden_states"


def plan(server: Server, workload: Workload) -> Path:
    root, file = server.model.parent / f"{workload.name}-plan", workload.file(server.model.parent)
    if not root.exists():
        hsdump.plan(hsdump.RunConfig(model=server.model, input_file=file, output_dir=root))
    return root


def from_feed(url: str, server: Server, workload: Workload, _: Path, rate: float = np.inf) -> Pass:
    source = DumpSource(plan(server, workload), feed=url)
    return _consume(_Fed(source, pre_norm=True, post_norm=False), workload, rate)


def from_connector(server: Server, workload: Workload, _: Path) -> Pass:
    return _consume(_Connector(server, workload), workload, np.inf)


class _Fed(DumpDataset):
    """A feed's items as speculators' samples."""

    def __getitems__(self, positions: list[int]) -> list[dict]:
        return list(map(to_sample, super().__getitems__(positions)))


class _Connector(Dataset):
    """A re-creation of speculators' online mode: ask, await the lock, load, check, delete."""

    def __init__(self, server: Server, workload: Workload) -> None:
        self._url, self._model = f"{server.live.url}/completions", str(server.model)
        self._prompts = workload.prompts

    def __getitem__(self, position: int) -> dict:
        prompt = self._prompts[position]
        body = {"model": self._model, "prompt": prompt, "max_tokens": 1, "return_token_ids": True}
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self._url, json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request, timeout=60) as reply:
            path = json.load(reply)["kv_transfer_params"]["hidden_states_path"]
        if os.path.exists(f"{path}.lock"):
            with open(f"{path}.lock", "r+") as lock:
                while not _try_lock(lock):
                    time.sleep(LOCK_POLL_SECONDS)
            os.remove(f"{path}.lock")
        tensors = load_file(path)
        ids, states = tensors["token_ids"], tensors["hidden_states"]
        if ids.tolist() != prompt or not torch.stack(torch.aminmax(states)).isfinite().all():
            raise RuntimeError(f"{path} holds other tokens, or states that are not finite")
        os.remove(path)
        return dict(zip(_KEYS, (ids, states[:, :-1].flatten(1), states[:, -1]), strict=True))


def _try_lock(file: object) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _batches(workload: Workload) -> list[list[int]]:
    batches, room = [], 0
    for position in np.random.default_rng(0).permutation(len(workload.prompts)).tolist():
        if (room := room - len(workload.prompts[position])) < 0:
            batches.append([])
            room = BATCH_TOKENS - len(workload.prompts[position])
        batches[-1].append(position)
    return batches


def _joined(samples: list[dict]) -> dict:
    return {key: torch.cat([sample[key] for sample in samples]) for key in _KEYS}


def _consume(dataset: Dataset, workload: Workload, rate: float) -> Pass:
    """The clock starts once the workers are up. `rate` is the most tokens taken in a second."""
    batches, ready = _batches(workload), multiprocessing.get_context("fork").Barrier(WORKERS + 1)
    loader = DataLoader(
        dataset,
        batch_sampler=batches,
        collate_fn=_joined,
        num_workers=WORKERS,
        prefetch_factor=PREFETCH,
        multiprocessing_context="fork",
        worker_init_fn=lambda _: ready.wait(),
    )
    delivered, tokens, size = iter(loader), 0, 0
    ready.wait(60)
    started = time.monotonic()
    for positions in batches:
        batch = next(delivered)
        if batch["input_ids"].tolist() != [t for at in positions for t in workload.prompts[at]]:
            raise RuntimeError("a batch holds other tokens")
        tokens += len(batch["hidden_states"])
        size += sum(batch[key].nbytes for key in _KEYS[1:])
        time.sleep(max(started + tokens / rate - time.monotonic(), 0))
    return tokens, time.monotonic() - started, size
