"""The peer of generation.py: `vllm.LLM` in a process of its own, at any concurrency."""

import gc
import multiprocessing
import os
import signal
import threading
import time


class Concurrency:
    """Extends vLLM's worker, which shares its process with the scheduler."""

    def run_at_most(self, count):
        """Do what --max-num-active-seqs does, so that one engine serves the whole sweep."""
        from vllm.v1.core.sched.scheduler import Scheduler

        if not hasattr(self, "found_scheduler"):
            gc.unfreeze()
            found = (each for each in gc.get_objects() if issubclass(type(each), Scheduler))
            (self.found_scheduler,) = found
            gc.freeze()
        assert count <= self.found_scheduler.max_num_running_reqs
        assert self.found_scheduler.max_num_active_reqs > 0
        self.found_scheduler.max_num_active_reqs = count


def _end_with_parent():
    """A benchmark that is killed must not leave an engine on the GPU."""
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGKILL)


def serve(pipe, model, settings, log_file):
    """Send the device's name. Then time each set of prompts, and send the tokens and seconds."""
    os.setsid()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with open(log_file, "wb") as log:
        for stream in 1, 2:
            os.dup2(log.fileno(), stream)
    import vllm
    from vllm.platforms import current_platform

    llm = vllm.LLM(model, worker_extension_cls="generation_peer.Concurrency", **settings)
    pipe.send(f"{current_platform.get_device_name()}, vLLM {vllm.__version__}")
    while True:
        prompts, sampling, concurrency = pipe.recv()
        llm.collective_rpc("run_at_most", args=(concurrency,))
        llm.reset_prefix_cache()
        given = [{"prompt_token_ids": ids} for ids, _ in prompts]
        params = [vllm.SamplingParams(**sampling | {"max_tokens": most}) for _, most in prompts]
        started = time.perf_counter()
        results = llm.generate(given, params, use_tqdm=False)
        seconds = time.perf_counter() - started
        pipe.send((sum(len(result.outputs[0].token_ids) for result in results), seconds))
