"""Real speculators, fed by real vLLM."""

import shutil
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import hsdump
from support import training
from support.data import random_tokens, token_row, token_rows, write_jsonl
from support.feeds import Feed, start_feed, train_and_kill
from support.models import tiny_model
from support.servers import free_port
from support.trainer_dumps import dump_rows, export_dump, hsdump_cli, saved_flags
from support.training import SPECULATORS
from support.watching import snapshot, wait_until

pytestmark = pytest.mark.vllm

ROWS = token_rows(10, lengths=(40, 100)) + token_rows(10, seed=1, prefix=random_tokens(60, seed=9))
MEMORY = 2**20  # about five conversations


class Restarted(Feed):
    """A feed's process, and a folder in memory that its successor uses too."""

    def __init__(self, model, log):
        super().__init__(free_port())
        self.folder, self.log = Path(tempfile.mkdtemp(dir="/dev/shm")), log
        self._words = "--model", model, "--engine", "vllm", "--max-seq-len", 400
        self._words += "--memory", MEMORY, "--memory-dir", self.folder, "--", "--dtype", "float32"
        self.start()

    def start(self):
        with self.log.open("a") as log:
            self.process = start_feed(self.port, *self._words, stderr=log)

    def ready(self):
        return self.wait(lambda: self.process.poll() is None)


@pytest.fixture(scope="module")
def model():
    return tiny_model("qwen3", dtype="float32", num_hidden_layers=training.DEPTH)


@pytest.fixture(scope="module")
def feed(model, tmp_path_factory):
    feed = Restarted(model, tmp_path_factory.mktemp("feed") / "log")
    try:
        yield feed.ready()
        feed.process.terminate()
        assert feed.process.wait(60) == 0 and not list(feed.folder.iterdir())
    finally:
        feed.process.kill()
        print(feed.log.read_text())
        shutil.rmtree(feed.folder)


@pytest.fixture(scope="module")
def run():
    with training.trainer_runner() as run:
        yield run


def plan_rows(model, folder, rows):
    files = (
        "--input-file",
        write_jsonl(folder / "rows.jsonl", rows),
        "--output-dir",
        folder / "plan",
    )
    assert hsdump_cli("plan", "--model", model, *files) == 0
    return folder / "plan"


def test_two_epochs_outlast_the_engine_and_the_feed(model, feed, run, tmp_path):
    plan = plan_rows(model, tmp_path, ROWS)
    before, first = snapshot(plan), feed.process
    (first_folder,) = feed.folder.iterdir()
    words = "train", "speculators", plan, "--feed", feed.url, "--", *SPECULATORS, "--epochs", 2
    with ThreadPoolExecutor(1) as pool:
        trained = pool.submit(run, tmp_path / "run", train_and_kill, first.pid, model, *words)
        wait_until(lambda: first.poll() is not None or trained.done())
        feed.start()
        trained.result()
    assert first.returncode == -9 and feed.log.read_text().count("passed its proofs") == 3
    seen = [line.split() for line in (tmp_path / "run/seen").read_text().splitlines()]
    for epoch in seen[: len(ROWS)], seen[len(ROWS) :]:
        assert Counter(name for name, _ in epoch) == Counter(row["id"] for row in ROWS)
    assert max(float(error) for _, error in seen) < 1e-3
    assert snapshot(plan) == before and not first_folder.exists()
    written = {path.name for path in tmp_path.rglob("*.safetensors")}
    assert written == {"model.safetensors", "split.safetensors"}  # no states


def test_speculators_own_online_mode(model, feed, run, tmp_path):
    export = export_dump(
        dump_rows(tmp_path / "dump", ROWS, model=model), tmp_path / "e", "speculators"
    )
    words = *saved_flags(export), *SPECULATORS, "--epochs", 1
    run(tmp_path / "offline", "speculators", *words)
    shutil.rmtree(export / "hidden_states")
    before = feed.ready().metric("conversations_total")
    online = "--on-missing", "generate", "--vllm-endpoint", f"{feed.url}/v1"
    run(tmp_path / "online", "speculators", *words, *online)
    ours, theirs = (training.speculators_result(tmp_path / n)[0] for n in ("online", "offline"))
    assert ours["loss_epoch"] == pytest.approx(theirs["loss_epoch"], rel=1e-3)
    assert feed.metric("conversations_total") - before == len(ROWS)
    assert not list(feed.folder.glob("*/*.safetensors"))


def test_a_prefix_is_computed_once_and_again_when_its_rows_are_gone(model, feed, tmp_path):
    prefix = random_tokens(256, seed=3)  # two of the CPU build's blocks
    rows = [token_row(f"p{n}", prefix + random_tokens(20, seed=n)) for n in range(3)]
    rows += [token_row("other", random_tokens(390, seed=4))]
    true = hsdump.open(dump_rows(tmp_path / "dump", rows, model=model))
    dataset = hsdump.open(plan_rows(model, tmp_path, rows), feed=feed.ready().url)
    for at, computed, recomputed in (0, 276, 0), (1, 20, 0), (1, 0, 0), (3, 390, 0), (2, 276, 1):
        before = feed.metric("computed_tokens_total"), feed.metric("recomputed_total")
        for key in "aux_hidden_states", "hidden_states":
            assert (dataset[at][key] - true[at][key]).norm() < 1e-3 * true[at][key].norm()
        after = feed.metric("computed_tokens_total"), feed.metric("recomputed_total")
        assert (after[0] - before[0], after[1] - before[1]) == (computed, recomputed)
