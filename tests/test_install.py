"""The product as a user gets it: outside the checkout, from a wheel and from a git URL."""

import os
import shutil
import subprocess
import sys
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
    (site / "libraries.pth").write_text(str(Path(yaml.__file__).parents[1]))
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
        heavy = {{"torch", "transformers", "datasets", "ray", "vllm", "pyarrow", "numba"}}
        sys.exit(str(set(sys.modules) & heavy))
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


TYPED_PROGRAM = """
from pathlib import Path
from typing import Any, assert_type

import hsdump
import numpy as np

config = hsdump.RunConfig(model="m", input_file="chats.jsonl", output_dir="dump", limit=3)
assert_type(config.output_dir, Path)
assert_type(hsdump.run(config), hsdump.RunResult)
assert_type(hsdump.plan(config).status, hsdump.Status)
assert_type(hsdump.open("dump").lengths, np.ndarray)
assert_type(hsdump.open(Path("dump"))[0], dict[str, Any])
assert_type(hsdump.export(hsdump.ExportConfig(dump="a", output_dir="b", format="eagle")).added, int)
hsdump.run("dump")  # type: ignore[arg-type]
hsdump.RunConfig(model="m")  # type: ignore[call-arg]
hsdump.no_such_name  # type: ignore[attr-defined]
"""


@pytest.mark.slow
def test_the_api_has_its_types(tmp_path):
    names = "".join(f"reveal_type(hsdump.{name})\n" for name in hsdump.__all__)
    (program := tmp_path / "program.py").write_text(TYPED_PROGRAM + names)
    command = [sys.executable, "-m", "mypy", "--enable-error-code=unused-ignore", program]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    errors = [
        line for line in done.stdout.splitlines() if "program.py" in line and "error:" in line
    ]
    assert errors == [] and done.stdout.count("Revealed type") == len(hsdump.__all__), done.stdout
    assert 'Revealed type is "Any"' not in done.stdout
