"""The manual is true: its reference is current, its links lead somewhere, and its tutorial runs."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_reference_is_what_the_code_generates():
    generated = runpy.run_path(ROOT / "scripts" / "write_reference.py")["reference"]()
    assert (ROOT / "docs" / "reference.md").read_text() == generated, "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.slow
def test_the_tutorial_trains_a_drafter(tmp_path):
    setup, *steps = re.findall(
        r"```sh\n(.*?)```", (ROOT / "docs" / "tutorial.md").read_text(), re.S
    )
    assert setup.split("\n")[0] == "make setup"  # which has made the environment that we run in
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        ["bash", "-euc", "".join(steps)],
        cwd=tmp_path,
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert "12 rows: 12 dumped" in done.stdout and "No faults." in done.stdout
    first, last = (load_file(tmp_path / "out/drafter" / n / "model.safetensors") for n in "02")
    assert last["fc.weight"].isfinite().all() and not torch.equal(
        first["fc.weight"], last["fc.weight"]
    )
