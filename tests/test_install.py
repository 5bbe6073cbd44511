"""The product as a user gets it: outside the checkout, from a wheel and from a git URL."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import yaml

import hsdump
from hsdump.cli.main import COMMANDS
from support.data import token_rows, write_jsonl
from support.models import tiny_model

ROOT = Path(__file__).parent.parent
PIP = [sys.executable, "-m", "pip", "--quiet"]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_run_works_when_installed(tmp_path, source):
    repo = tmp_path / "repo"
    repo.mkdir()
    for name in ("collector", "server_plugin", "pyproject.toml", "README.md", ".gitignore"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, repo / name)
    if source == "wheel":
        subprocess.run([*PIP, "wheel", "--no-deps", "-w", tmp_path, repo], check=True)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", repo, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for args in (["init", "-q"], ["add", "."], ["commit", "-qm", "Add the package"]):
            subprocess.run([*git, *args], check=True)
        package = f"git+{repo.as_uri()}"
    # The new environment borrows the libraries, but not the editable install.
    environment = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    python = environment / "bin" / "python"
    subprocess.run([*PIP, "--python", python, "install", "--no-deps", package], check=True)
    (site,) = environment.glob("lib/*/site-packages")
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(repo)

    flags = "--model", tiny_model(), "--engine", "transformers", "--output-dir", "dump"
    rows = write_jsonl(tmp_path / "rows.jsonl", token_rows(3))
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [environment / "bin" / "hsdump", "run", "--input-file", rows, *flags]
    subprocess.run(command, cwd=tmp_path, env=clean, check=True)
    assert len(hsdump.open(tmp_path / "dump")) == 3
    assert (site / "hsdump_vllm" / "worker.py").is_file()


@pytest.mark.slow
def test_help_loads_no_heavy_library():
    script = f"""if True:
        import contextlib, sys
        from hsdump.cli.main import main
        for command in {list(COMMANDS)}:
            with contextlib.suppress(SystemExit):
                main([command, "--help"])
        sys.exit(str(set(sys.modules) & {{"torch", "transformers", "datasets", "ray", "vllm"}}))
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stderr.strip(), done.stdout.count("usage:")) == ("set()", len(COMMANDS))


def test_every_public_name_loads():
    assert all(callable(getattr(hsdump, name)) for name in hsdump.__all__)


@pytest.mark.parametrize("name", ["demo-cpu", "qwen3-8b", "qwen3-235b-moe"])
def test_the_shipped_configs_are_accepted(name):
    from hsdump.cli.flags import read_flags
    from hsdump.cli.main import parse

    path = ROOT / "configs" / f"{name}.yaml"
    args = parse(["run", "--config", str(path), "--input-file", "chats.jsonl", "--", "--seed", "1"])
    config = read_flags(args, hsdump.RunConfig)
    assert config.model == yaml.safe_load(path.read_text())["model"]
    assert (config.input_file, config.vllm_args[-2:]) == (["chats.jsonl"], ["--seed", "1"])
