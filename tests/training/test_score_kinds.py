"""`hsdump score` on real vLLM, with the kinds of drafter that test_score.py leaves out."""

import pytest

from support.drafters import dump_of_replies, small_target, training_words
from support.lora import make_adapter
from support.models import edited_model
from support.scoring import BF16, run_score
from support.trainer_dumps import hsdump_cli

pytestmark = [pytest.mark.vllm, pytest.mark.extended]


@pytest.fixture(scope="module")
def dump(tmp_path_factory):
    root = tmp_path_factory.mktemp("kinds")
    return dump_of_replies(root / "dump", small_target(root / "target"))


@pytest.fixture
def train(run, tmp_path):
    def train(trainer, algorithm, dump):
        run(tmp_path, "hsdump", *training_words(trainer, algorithm, dump, tmp_path))
        return tmp_path / "out"

    return train


@pytest.fixture
def score(run, tmp_path):
    def score(*words, vllm=()):
        return run_score(run, tmp_path, *words, "--json", vllm=(*vllm, *BF16))

    return score


def specforge_export(words):
    from specforge import cli

    return cli.main(["export", *words])


def first_accepted(result):
    return result["by_position"][0]["accepted"]


def test_ngram_is_scored_without_a_proof(score, dump):
    result = score("ngram", dump)
    assert 0 < first_accepted(result) < 1 and result["proof"]["status"] == "skipped"


def test_a_whole_model_drafts_for_another(score, dump, tmp_path):
    def blur(weights):
        weights["model.layers.0.mlp.down_proj.weight"].mul_(0.5)

    result = score(edited_model(dump.with_name("target"), tmp_path / "small", blur), dump)
    assert 0.3 < first_accepted(result) < 1 and result["proof"]["status"] == "skipped"


def test_what_specforge_exports_passes_the_proof(run, train, score, dump, tmp_path):
    out = train("specforge", "eagle3", dump)
    flags = ["--checkpoint", next(out.glob("*-best")), "--output-dir", "exported"]
    flags += ["--draft-config", out / "from-hsdump/draft-config.json"]
    run(tmp_path, specforge_export, "--to", "sglang", *flags)
    result = score("exported", dump)
    assert first_accepted(result) > 0.2 and result["proof"]["status"] == "passed"


def test_a_drafter_for_an_adapter_passes_the_proof(train, score, dump, tmp_path):
    target, adapted = dump.with_name("target"), tmp_path / "adapted"
    adapter = make_adapter(target, tmp_path / "adapter")
    flags = ["--model", target, "--lora", f"own={adapter}", "--engine", "transformers"]
    assert hsdump_cli("run", *flags, "--input-file", dump, "--output-dir", adapted) == 0
    # On a CPU, vLLM crashes if the drafter shares embeddings that an adapter could change.
    own_layers = "--lora-target-modules", "qkv_proj"
    result = score(train("speculators", "eagle3", adapted), vllm=own_layers)
    assert first_accepted(result) > 0.2 and result["proof"]["status"] == "passed"
