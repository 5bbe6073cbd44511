"""`feed` and `serve` listen beyond loopback only with a key, or when told to do without."""

import subprocess
import sys

import pytest

from hsdump.cli.flags import read_flags
from hsdump.cli.main import parse
from hsdump.common.errors import UsageError
from hsdump.engines.vllm.serving import KEYED_ROUTES, ServeConfig, server_process
from support.clusters import ISOLATED, with_system_programs
from support.models import tiny_model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "key", "listens"),
    [
        ("--host 0.0.0.0", "", False),
        ("--host ::", " ", False),
        ("--host 0.0.0.0", "secret", True),
        ("--host 0.0.0.0 --no-key", "", True),
        ("--host 127.0.0.2", "", True),
    ],
)
def test_a_feed(tmp_path, words, key, listens):
    command = [*ISOLATED, sys.executable, "-m", "hsdump", "feed", tmp_path, *words.split()]
    env = with_system_programs() | {"HSDUMP_FEED_KEY": key}
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as feed:
        first_line = feed.stderr.readline()
        if listens:
            feed.kill()
            assert "Listening on" in first_line
        else:
            assert "--no-key" in first_line and feed.wait() == 2


@pytest.fixture
def serve_command(tmp_path, monkeypatch):
    """Builds the command of `hsdump serve`, and starts nothing."""

    def build(words, key=""):
        monkeypatch.setenv("VLLM_API_KEY", key)
        (tmp_path / "vllm.yaml").write_text("host: 0.0.0.0")
        words = words.format(config=tmp_path / "vllm.yaml").split()
        args = parse(["serve", str(tiny_model()), "--channel-dir", str(tmp_path), *words])
        return server_process(read_flags(args, ServeConfig))[0]

    return build


@pytest.mark.parametrize(
    ("words", "key"),
    [
        ("--host 0.0.0.0", ""),
        ("--host 127.0.0.1 --hos=192.0.2.1", ""),
        ("--host=", ""),
        ("-- --config {config}", ""),
        ("--host :: --api-key=", "hidden by the flag"),
    ],
)
def test_serve_refuses_the_network_without_a_key(serve_command, words, key):
    with pytest.raises(UsageError, match=r"VLLM_API_KEY.*--no-key"):
        serve_command(words, key)


@pytest.mark.parametrize(
    ("words", "key", "is_guarded"),
    [
        ("--host 0.0.0.0", "secret", True),
        ("--host 0.0.0.0 --api-key secret", "", True),
        ("--host 0.0.0.0 --no-key", "", False),
        ("--host localhost", "", False),
        ("", "secret", False),
    ],
)
def test_serve_closes_the_routes_that_vllms_key_leaves_open(serve_command, words, key, is_guarded):
    assert (KEYED_ROUTES in serve_command(words, key)) == is_guarded
