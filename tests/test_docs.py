"""The manual is true: its reference is current, its links and commands work, its tutorial runs."""

import contextlib
import os
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import hsdump
from hsdump.cli.flags import read_flags
from hsdump.cli.main import parse
from hsdump.engines.vllm.command import serve_environment
from support.manual import commands_in
from support.servers import free_port
from support.training import QUIET

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
RECIPES = sorted((ROOT / "configs").glob("*.yaml"))
TUTORIAL = ROOT / "docs" / "tutorial.md"
PRINTED = (
    "48 rows: 48 dumped",
    "No faults.",
    "speculators passed the proof of the teacher",
    "The proof of the round passed",
    '"role":"assistant","content":"',
)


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


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert linked == {page.name for page in (ROOT / "docs").glob("*.md")}


def test_the_way_to_the_end_of_the_tutorial_is_short():
    pages = ROOT / "README.md", ROOT / "docs" / "overview.md", TUTORIAL
    assert sum(len(page.read_text().split()) for page in pages) < 2000


@pytest.mark.parametrize("page", [*PAGES, *RECIPES], ids=lambda page: page.name)
def test_every_command_has_only_flags_that_exist(page):
    text = page.read_text()
    if page.suffix == ".md":
        text = "".join(shell_blocks(text))
    for words in commands_in(text):
        parse([word for word in words if word != "..."])


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.name)
def test_a_recipe_is_valid(path):
    args = parse(["submit", "--config", str(path), "--input-file", "chats.jsonl"])
    assert read_flags(args, hsdump.SubmitConfig).model in path.read_text()


def shell_blocks(text):
    return re.findall(r"```sh\n(.*?)```", text, re.S)


def tutorial_script():
    """Its commands on a free port, with the replacement that it gives for vLLM's CPU build."""
    text = TUTORIAL.read_text()
    old, new = re.search(r"replace\s+`(.*?)`\s+with\s+`(.*?)`", text).groups()
    return "".join(shell_blocks(text)).replace(old, new).replace("8000", str(free_port()))


@pytest.mark.vllm
def test_the_tutorial_ends_with_a_scored_and_served_drafter(tmp_path, smol_files):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = serve_environment([]) | QUIET | {"PATH": path, "no_proxy": "127.0.0.1"}
    with (tmp_path / "output").open("w") as output:
        shell = subprocess.Popen(
            ["bash", "-euc", tutorial_script()],
            cwd=tmp_path,
            env=environment,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        status = shell.wait()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    printed = (tmp_path / "output").read_text()
    assert status == 0, printed[-6000:]
    for line in PRINTED:
        assert line in printed and line in TUTORIAL.read_text(), line
    assert float(re.search(r"^All +\d+ +\d+ +([\d.]+)", printed, re.M)[1]) > 1
