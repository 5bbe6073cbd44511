"""`hsdump score` on real vLLM, with drafters that each trainer has trained for a few seconds."""

import functools
import json
import shlex

import pytest

from support.commands import call
from support.data import write_jsonl
from support.drafters import (
    PROMPT_TOKENS,
    WINDOW,
    dump_of_replies,
    small_target,
    training_words,
    with_mistake,
)
from support.models import edited_model
from support.scoring import BF16, FLOAT32, SMALL_CACHE, run_score
from support.servers import serve
from support.trainer_dumps import dump_rows

pytestmark = pytest.mark.vllm

SPEED = "--speed", "--concurrency", "1,4"


@pytest.fixture(scope="module")
def dump(tmp_path_factory):
    root = tmp_path_factory.mktemp("score")
    return dump_of_replies(root / "dump", small_target(root / "target"))


@pytest.fixture(scope="module")
def trained(run, dump):
    """Gives a drafter's output folder, and the `vllm serve` line that `train` printed."""

    @functools.cache
    def train(trainer, algorithm="eagle3"):
        folder = dump.with_name(f"{trainer}-{algorithm}")
        output = run(folder, "hsdump", *training_words(trainer, algorithm, dump, folder))
        on_windows = "rows before each trained token" in output
        assert on_windows == (trainer == "speculators")
        (line,) = [line for line in output.splitlines() if line.startswith("vllm serve")]
        return folder / "out", shlex.split(line)

    return train


@pytest.fixture
def score(run, tmp_path):
    return functools.partial(run_score, run, tmp_path)


@pytest.fixture(scope="module")
def server(trained):
    """speculators' EAGLE-3, served with the line that `train` printed."""
    _, (_, _, model, *flags) = trained("speculators")
    flags += [*FLOAT32, *SMALL_CACHE, "--max-model-len", 128]
    flags += ["--per-request-spec-decode-metrics", "detailed"]
    with serve(model, *flags, plugin=False) as server:
        yield server


def assert_passed(result):
    proof = result["proof"]
    assert proof["status"] == "passed" and proof["rounds"] > 800
    assert 0.2 < result["by_position"][0]["accepted"] < 0.8
    assert result["expected_length"] == pytest.approx(result["served_length"], abs=0.02)
    # Wrong layers or a wrong RoPE base would have shown.
    suspects = [each for each in proof["suspects"] if each["setting"] in ("layers", "rope")]
    assert len(suspects) >= 5 and all(each["evidence"] < -4 for each in suspects)


def test_in_float32_the_rounds_are_predicted_beyond_the_window_too(trained, score, server):
    before = [
        server.metric(f"vllm:spec_decode_num_{n}_total") for n in ("drafts", "accepted_tokens")
    ]
    result = score(trained("speculators")[0], "--json", "--base-url", server.url)
    assert_passed(result)
    assert result["rounds_that_differ"] <= 1
    assert PROMPT_TOKENS > WINDOW
    (no_window,) = [each for each in result["proof"]["suspects"] if each["setting"] == "window"]
    assert no_window["spoiled"] > 5
    # vLLM's own counters agree.
    after = [
        server.metric(f"vllm:spec_decode_num_{n}_total") for n in ("drafts", "accepted_tokens")
    ]
    rounds, accepted = (a - b for a, b in zip(after, before, strict=True))
    assert result["rounds"] == rounds
    assert result["served_length"] == pytest.approx(1 + accepted / rounds)
    # By default the prompts are those that the run validated on.
    record = json.loads((trained("speculators")[0] / "servable" / "hsdump.json").read_text())
    held_out = {name: counts["validation"] for name, counts in record["sources"].items()}
    assert {name: each["conversations"] for name, each in result["by_source"].items()} == held_out
    assert result["speedup"] is None and result["speculative_config"] is None


def test_files_of_prompts_are_scored_with_sampling_and_plotted(trained, server, tmp_path, capsys):
    short = write_jsonl(tmp_path / "short.jsonl", [{"prompt": f"Say {n}."} for n in range(6)])
    long = [{"turns": [f"Count to {n}. " * 9, "Again."]} for n in range(3)]
    long = write_jsonl(tmp_path / "long.jsonl", [*long, {"prompt": "x" * 200}, {"prompt": ""}])
    words = ["score", trained("speculators")[0], "-i", short, "-i", long, "--base-url", server.url]
    words += ["--temperature", 1, "--seed", 1, "--max-tokens", 16, "--plot", tmp_path / "plot.svg"]
    outcome = call(capsys, *words)
    assert outcome.status == 0
    counts = {line.split()[0]: line.split()[1] for line in outcome.out.splitlines() if line[1:]}
    assert (counts["All"], counts["short.jsonl"], counts["long.jsonl"]) == ("9", "6", "3")
    assert "1 too_long" in outcome.out
    assert "did not run, since it needs greedy sampling" in outcome.out
    assert "short.jsonl" in (tmp_path / "plot.svg").read_text()
    assert call(capsys, *words).status == 0  # its own plot is not in the way


def test_a_server_with_another_drafter_fails_without_a_suspect(trained, score, server):
    result = score(
        trained("specforge")[0], "--json", "--sample", 8, "--base-url", server.url, status=1
    )
    assert result["proof"]["status"] == "failed" and result["proof"]["setting"] is None


def test_speculators_own_checkpoint_is_proven_as_it_is(trained, score, server, dump):
    checkpoint = trained("speculators")[0] / "0"
    result = score(checkpoint, dump, "--json", "--sample", 8, "--base-url", server.url)
    assert (result["conversations"], result["proof"]["status"]) == (8, "passed")


def test_other_weights_of_the_same_shape_are_refused(trained, dump, tmp_path, capsys):
    out, _ = trained("speculators")
    tuned = edited_model(
        dump.with_name("target"), tmp_path / "tuned", lambda w: w["model.norm.weight"].mul_(2)
    )
    rows = [{"input_ids": [5] * 16, "loss_mask": [0, 1] * 8}]
    other = dump_rows(tmp_path / "dump", rows, model=tuned)
    for words in ["--model", tuned], [other]:
        outcome = call(capsys, "score", out, *words)
        assert outcome.status == 2 and "Starting vLLM" not in outcome.err
        assert f"not {tuned}. To score it there anyway, pass --allow-other-target" in outcome.err


def test_modelopts_drafter_passes(trained, score):
    assert_passed(score(trained("modelopt")[0], "--json", vllm=BF16))


def test_specforges_drafter_passes_and_its_speed_is_measured(trained, score):
    result = score(trained("specforge")[0], "--json", *SPEED, vllm=BF16)
    assert_passed(result)
    assert list(result["speedup"]) == ["1", "4"]
    for level, speeds in result["tokens_per_second"].items():
        assert result["speedup"][level] == speeds["with_drafter"] / speeds["without_drafter"] > 0
    cache = result["kv_cache_tokens"]  # the drafter adds one layer like the target's eight
    assert cache["with_drafter"] / cache["without_drafter"] == pytest.approx(8 / 9, abs=0.01)


@pytest.mark.parametrize(
    ("trainer", "algorithm", "mistake", "named"),
    [
        ("specforge", "dflash", "layers", "the layers 1,4,6 (off by one), not 2,5,7"),
        ("speculators", "dflash", "rope", "the RoPE base 10, not base 1,000"),
        ("speculators", "eagle3", "vocabulary", "another vocabulary map (d2t)"),
    ],
    ids=["layers", "rope", "vocabulary"],
)
def test_a_planted_mistake_is_named(trained, score, tmp_path, trainer, algorithm, mistake, named):
    wrong = with_mistake(trained(trainer, algorithm)[0] / "servable", tmp_path / "wrong", mistake)
    output = score(wrong, vllm=BF16, status=1)
    assert f"The proof of the round failed: vLLM serves the drafter with {named}." in output
    # Apart from that setting and rounding, the server does what the trainer's model does.
    (row,) = [line for line in output.splitlines() if line.startswith(named)]
    assert int(row.split()[-1]) < 25
