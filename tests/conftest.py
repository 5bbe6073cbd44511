import gc
import os
import signal
from pathlib import Path

import pytest

from support.models import SMOL

SLOW_TEST_SECONDS = 900  # with its fixtures, which may start servers

# One unpinned thread: by default vLLM takes every core and spins on them.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
os.environ["VLLM_LOGGING_LEVEL"] = "INFO"  # importing trl would silence the servers' logs
# On the CPU this runs the worker inside the engine's process, which saves a quarter of a start.
os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.getenv("PYTHONPATH"), str(Path(__file__).parent / "support" / "quick_start")])
)
gc.set_threshold(100_000)  # as in those processes
# A shell's background jobs ignore Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def smol_files():
    """Download them by name: vLLM first lists a commit's files, which some mirrors cannot."""
    from huggingface_hub import hf_hub_download, model_info

    commit = model_info(SMOL).sha
    settings = "config.json", "generation_config.json", "tokenizer_config.json"
    for name in *settings, "tokenizer.json", "model.safetensors":
        hf_hub_download(SMOL, name, revision=commit)


@pytest.fixture(scope="session")
def smol_server(smol_files):
    """SmolLM2 on real vLLM, with the plugin, prefix caching and 256 tokens a step."""
    from support.servers import serve

    with serve(SMOL, "--max-model-len", 2048, "--max-num-batched-tokens", 256) as server:
        yield server


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep a file's tests on one worker, and also all that share SmolLM2's servers.

    The groups that start vLLM go first, so that the workers end together.
    """
    groups = {}
    for item in items:
        shares = "smol_server" in item.fixturenames or item.path.parent.name == "generate"
        groups[item] = "servers" if shares else item.path.stem
        item.add_marker(pytest.mark.xdist_group(groups[item]))
        if item.get_closest_marker("slow") or item.get_closest_marker("vllm"):
            item.add_marker(pytest.mark.timeout(SLOW_TEST_SECONDS))
    long = {groups[item] for item in items if item.get_closest_marker("vllm")}
    items.sort(key=lambda item: (groups[item] != "servers", groups[item] not in long))


def pytest_configure(config):
    # The GPU's tests run without pytest-xdist, and an unknown marker is an error.
    config.addinivalue_line("markers", "xdist_group: tests that stay on one worker")
