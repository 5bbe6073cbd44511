"""Which servers are started for generating, and how many requests each is sent at a time."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from hsdump.common.options import ModelOptions
from hsdump.engines.vllm import stock
from hsdump.engines.vllm.flags import flag_value
from hsdump.engines.vllm.options import ServerOptions
from hsdump.engines.vllm.window import MAX_PER_RANK, WITHOUT_METRICS, RequestWindow
from support.plans import save_model


def metrics(usage, running, waiting=0, capacity=1_000_000):
    values = {"kv_cache_usage_perc": usage, "num_requests_running": running}
    values["num_requests_waiting"] = waiting
    lines = [f'vllm:{name}{{engine="0"}} {value}' for name, value in values.items()]
    info = f'vllm:cache_config_info{{block_size="16",num_gpu_blocks="{capacity // 16}"}} 1.0'
    return "\n".join([*lines, info, ""])


def test_the_window_follows_the_most_that_requests_have_lately_held():
    window = RequestWindow(None)
    assert window.limit == WITHOUT_METRICS
    window.observe(metrics(0, 0))
    assert window.limit == MAX_PER_RANK
    window.sent(488, 30_000)  # replies are guessed to have 512 tokens
    assert window.limit == 970
    window.observe(metrics(0.5, 970))  # they are still young, which allows no more
    assert window.limit == 970
    window.observe(metrics(1, 500, waiting=470))
    assert window.limit == 485
    window.observe(metrics(0.5, 2))  # a few stragglers say nothing
    assert window.limit == 485
    for limit in 485, 485, 1960:  # shorter replies raise it once two turnovers have shown them
        window.observe(metrics(0.24, 485))
        assert window.limit == limit
        window.finished(485)


@pytest.mark.parametrize(("capacity", "limit"), [(50_000, 96), (200_000, 256), (400_000, 388)])
def test_a_small_cache_is_overfilled_up_to_a_full_step(capacity, limit):
    window = RequestWindow(None)
    window.observe(metrics(0, 0, capacity=capacity))
    window.sent(900, 100)
    assert window.limit == limit


def test_a_job_keeps_to_the_window(command, stub):
    in_flight = []

    async def before(_):
        in_flight.append(stub.in_flight)
        await asyncio.sleep(0.1)

    stub.before, stub.metrics = (
        before,
        lambda: metrics(stub.in_flight / 10, stub.in_flight, 0, 1008),
    )
    rows = [{"id": at, "input_ids": [at] * 50} for at in range(40)]
    command.lines("generate", rows, "--base-url", stub.url, "--max-tokens", 50)
    assert max(in_flight) == 2 * 9


@pytest.fixture
def servers_for(tmp_path, monkeypatch):
    """On a machine with four GPUs of 80 GB and 64 cores."""
    monkeypatch.setattr(stock, "cpu_build", lambda: False)
    monkeypatch.setattr(stock, "visible_gpus", lambda: list("0123"))
    monkeypatch.setattr(stock, "num_cores", lambda: 64)
    card = SimpleNamespace(total_memory=80_000_000_000)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: card)
    monkeypatch.setattr("hsdump.engines.vllm.command.vllm_installed", lambda: True)

    def servers_for(width, *flags, **options):
        path = save_model(tmp_path / "model") / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"hidden_size": width}))
        model, given = ModelOptions(model=path.parent), ServerOptions(vllm_args=flags)
        servers = stock.stock_servers(model, given, tmp_path, may_share_gpus=True, **options)
        words = servers[0]._command[servers[0]._command.index("--host") :]
        names = "--api-server-count", "--kv-cache-memory-bytes"
        gpus = " ".join(server.env["CUDA_VISIBLE_DEVICES"] for server in servers)
        return gpus, *(flag_value(words, name) for name in names)

    return servers_for


def test_every_gpu_gets_a_server_with_several_front_ends(servers_for):
    assert servers_for(4096) == ("0 1 2 3", "4", None)
    assert servers_for(4096, "-tp", "2") == servers_for(4096, "-pp", "2") == ("0,1 2,3", "4", None)
    assert servers_for(4096, "--api-server-count", "1", num_engines=2) == ("0 1", "1", None)


def test_a_small_model_gets_several_engines_that_share_each_gpus_memory(servers_for):
    thrice = " ".join(["0 1 2 3"] * 3)
    assert servers_for(512) == (thrice, None, "13333333333")
    assert servers_for(512, "--kv-cache-memory-bytes", "900") == (thrice, None, "300")
    assert servers_for(512, "--gpu-memory-utilization", "0.5")[0] == "0 1 2 3"
    assert servers_for(512, num_engines=4)[0] == "0 1 2 3"
