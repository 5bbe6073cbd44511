"""One trainer in its own process, which takes its turns on the GPU when it is told to."""

import contextlib
import multiprocessing
import os
import signal
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import synthetic
import torch

import hsdump
from hsdump.training.trainers import on_cpu

PREFETCH = 1  # batches for each worker
WARM_STEPS = 2  # which compile


@dataclass(frozen=True)
class Case:
    name: str
    lengths: synthetic.Lengths
    batch_length: int
    workers: int
    timed_steps: int | None  # None: the rest of the epoch
    dump: dict[str, Any] | None = None  # its settings; None for stock speculators on its own files


def run_case(case: Case, scale: synthetic.Scale, work: Path, driver: Connection) -> None:
    log = os.open(work / f"{case.name}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1), os.dup2(log, 2)
    from speculators.train import cli
    from speculators.train.config import TrainConfig

    model, data = work / "model", work / case.name
    if case.dump is None:
        synthetic.write_stock_files(data, scale, case.lengths)
    else:
        synthetic.write_dump(data, model, scale, case.lengths, **case.dump)
    torch.cuda.empty_cache()
    flags = {"draft_vocab_size": scale.draft_vocab_size, "total_seq_len": case.batch_length}
    flags |= {"sliding_window": scale.tokens(2048)}
    flags |= {"num_workers": case.workers, "prefetch_factor": PREFETCH, "log_freq": 1000}
    flags |= {"save_path": work / f"{case.name}-out", "log_dir": work, "mask_token_id": 0}
    if case.dump is None:
        flags |= {"verifier_name_or_path": model, "data_path": data, "on_missing": "raise"}
    has_gpu = synthetic.DEVICE == "cuda"
    flags |= {} if has_gpu else on_cpu.SPECULATORS_SETTINGS
    words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    Stopwatch(case, driver).attach()
    if case.dump is None:
        with contextlib.nullcontext() if has_gpu else on_cpu.speculators_on_cpu():
            cli.main(TrainConfig.resolve(words))
    else:
        config = hsdump.TrainConfig(trainer="speculators", dump=data, holdout=0, trainer_args=words)
        hsdump.train(config)


class Stopwatch:
    """It waits for the GPU only around the timed steps, so that work overlaps as usual."""

    def __init__(self, case: Case, driver: Connection) -> None:
        self._case, self._driver = case, driver
        self._trained: list[torch.Tensor] = []  # the tokens of each step
        # Batches that were loaded while this trainer waited for its turn are not timed.
        self._untimed = WARM_STEPS + case.workers * PREFETCH + 2
        self._started = self._optimizer_seconds = 0.0

    def attach(self) -> None:
        from speculators.train.trainer import Trainer

        set_up, step = Trainer.setup_model, Trainer._optimizers_step

        def set_up_in_turn(trainer: Any) -> None:
            iter(trainer.train_loader)  # starts the workers
            self._wait_for_turn()
            if synthetic.DEVICE == "cuda":
                torch.cuda.reset_peak_memory_stats()
            set_up(trainer)
            trainer.model.register_forward_pre_hook(self._count, with_kwargs=True)

        def timed_step(trainer: Any) -> None:
            number, timed_steps = len(self._trained), self._case.timed_steps
            last = self._untimed + timed_steps if timed_steps else len(trainer.train_loader)
            before = _now() if number == self._untimed else 0.0
            step(trainer)
            if number == WARM_STEPS:
                torch.cuda.empty_cache()
                self._wait_for_turn()
            elif number == self._untimed:
                self._started = _now()
                self._optimizer_seconds = self._started - before
            elif number == last:
                self._finish()

        Trainer.setup_model, Trainer._optimizers_step = set_up_in_turn, timed_step

    def _count(self, _: Any, __: Any, batch: dict[str, Any]) -> None:
        self._trained.append(batch["loss_mask"].sum())

    def _wait_for_turn(self) -> None:
        self._driver.send("waiting")
        self._driver.recv()

    def _finish(self) -> None:
        seconds, timed = _now() - self._started, self._trained[self._untimed :]
        result = {
            "step_ms": 1000 * seconds / len(timed),
            "optimizer_ms": 1000 * self._optimizer_seconds,
            "trained_tokens_per_s": int(sum(timed)) / seconds,
            "steps": len(self._trained),
            "trained_tokens": int(sum(self._trained)),
            "peak_gb": torch.cuda.max_memory_allocated() / 1e9,
        }
        self._driver.send(result)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # a DataLoader raises if a worker dies
        for worker in multiprocessing.active_children():
            worker.kill()
        os._exit(0)  # with no checkpoint and no validation


def _now() -> float:
    if synthetic.DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()
