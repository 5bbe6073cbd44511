"""A dump's length limit, the engine's own, and LongRoPE, whose states depend on them."""

import numpy as np
import pytest
import torch

import hsdump
from hsdump.cli.main import main
from hsdump.common.errors import HsdumpError, UsageError
from hsdump.common.model_facts import read_model_facts
from hsdump.common.options import ModelOptions
from hsdump.engines.vllm.length import Lengths
from hsdump.jobs.score.drafter import find_drafter
from hsdump.jobs.score.proving import ProofJob
from hsdump.jobs.score.target import choose_target
from hsdump.store.dump.folder import Dump
from hsdump.store.dump.settings import DumpSettings
from hsdump.training.servable import serve_command
from support.data import random_tokens, token_row, verify_strictly, write_jsonl
from support.dumps import dump_rows
from support.feeds import feed_in_thread
from support.models import tiny_model
from support.servers import serve

ORIGINAL = 128


def long_model():
    return tiny_model(max_position_embeddings=32768)


@pytest.fixture(scope="module")
def phi():
    rope = {"type": "longrope", "short_factor": [1.0] * 16, "long_factor": [8.0] * 16}
    sizes = {"original_max_position_embeddings": ORIGINAL, "max_position_embeddings": 512}
    uncached = tiny_model.__wrapped__  # a dict cannot be a key
    return uncached("phi3", rope_scaling=rope, initializer_range=0.08, **sizes)


def rows_of(*lengths):
    return [token_row(f"c{length}", random_tokens(length)) for length in lengths]


def plan(root, model, rows, *flags):
    files = "--input-file", write_jsonl(root.with_suffix(".jsonl"), rows), "--output-dir", root
    return main(list(map(str, ["plan", "--model", model, *files, *flags])))


def test_by_default_only_the_model_limits_the_length(tmp_path, capsys):
    assert plan(tmp_path / "a", long_model(), rows_of(20, 9000, 32768)) == 0
    assert hsdump.status(tmp_path / "a").pending == 3
    assert plan(tmp_path / "b", long_model(), rows_of(20, 32769)) == 1
    assert "the model has no more positions" in capsys.readouterr().out
    assert plan(tmp_path / "c", long_model(), rows_of(20, 9000), "--max-seq-len", 8192) == 0
    assert hsdump.status(tmp_path / "c").skipped == 1


def test_a_dump_that_has_begun_keeps_its_limit(tmp_path):
    root = tmp_path / "dump"
    assert plan(root, long_model(), rows_of(20), "--max-seq-len", 50) == 0
    assert plan(root, long_model(), rows_of(20)) == 0
    assert DumpSettings.of(root).max_seq_len == 32768
    dump_rows(root, rows_of(20), model=long_model(), max_seq_len=50)
    result = dump_rows(root, rows_of(20, 30, 60), model=long_model())
    assert (result.status.dumped, result.status.skipped) == (2, 1)


@pytest.mark.parametrize(
    ("model", "limit", "planned", "wanted"),
    [
        ("long", 32768, [20, 20_000], "20001"),
        ("long", 32768, [20], "4097"),
        ("long", 100, [20], "101"),
        ("long", 10**6, [32768], "32769"),
        ("long", None, None, "auto"),
        ("long", 9000, None, "9001"),
        ("phi", None, None, "128"),
        ("phi", ORIGINAL, None, "128"),
        ("phi", 200, [20], "201"),
    ],
)
def test_the_engines_limit(model, limit, planned, wanted, phi):
    facts = read_model_facts(ModelOptions(model=phi if model == "phi" else long_model()))
    assert Lengths(limit, planned and np.array(planned)).max_model_len(facts) == wanted


@pytest.mark.vllm
def test_a_conversation_that_the_cache_cannot_hold_stops_the_run_with_the_counts(tmp_path):
    flags = {"engine": "vllm", "vllm_args": ["--kv-cache-memory-bytes", str(16 << 20)]}
    with pytest.raises(HsdumpError, match=r"1 of the 2 planned .* 99\.9% .* --max-seq-len \d+"):
        dump_rows(tmp_path / "dump", rows_of(20, 20_000), model=long_model(), **flags)


def test_long_rope_keeps_to_one_set_of_factors(phi, tmp_path, capsys):
    states = {}
    for limit, rows in (None, [100]), (ORIGINAL, [100]), (200, [100]), (300, [250]):
        root = tmp_path / str(limit)
        assert dump_rows(root, rows_of(*rows), model=phi, max_seq_len=limit, dtype="fp32").complete
        assert verify_strictly(root).faults == []
        states[limit] = hsdump.open(root)[0]["hidden_states"][:100]
    assert torch.equal(states[None], states[ORIGINAL])
    assert torch.allclose(states[200], states[300], atol=1e-3)  # Transformers' own choice for 250
    assert not torch.allclose(states[None], states[200], atol=0.1)
    both = tmp_path / "None", tmp_path / "200"
    assert main(list(map(str, ["select", *both, "--output-dir", tmp_path / "view"]))) == 2
    assert "LongRoPE's factors" in capsys.readouterr().err
    assert plan(tmp_path / "longer", phi, rows_of(100, 250)) == 1
    assert "set --max-seq-len to that context" in capsys.readouterr().out


@pytest.mark.parametrize(("limit", "wanted"), [(None, []), (200, ["--max-model-len", "200"])])
def test_a_drafter_is_served_with_its_dumps_factors(phi, tmp_path, limit, wanted):
    dump_rows(tmp_path / "dump", rows_of(100), model=phi, max_seq_len=limit)
    config = hsdump.ScoreConfig(drafter="ngram", dump=tmp_path / "dump")
    target = choose_target(config, find_drafter("ngram"), Dump(tmp_path / "dump"))
    assert serve_command(target, {})[3:-2] == wanted
    proof = ProofJob(
        config.model_copy(update={"vllm_args": wanted}),
        find_drafter("ngram"),
        read_model_facts(ModelOptions(model=str(phi))),
        tmp_path,
    )
    assert (proof._length_limit(100) > ORIGINAL) == bool(wanted)


def test_a_feed_with_the_other_factors_is_refused(phi, tmp_path):
    assert plan(tmp_path / "plan", phi, rows_of(100), "--max-seq-len", 200) == 0
    with (
        feed_in_thread(model=phi, engine="transformers") as feed,
        pytest.raises(UsageError, match="uses the short LongRoPE factors"),
    ):
        hsdump.open(tmp_path / "plan", feed=feed.url)


@pytest.mark.vllm
def test_long_rope_on_vllm(phi, tmp_path):

    with serve(phi, "--max-model-len", 201, "--skip-tokenizer-init") as server:
        flags = server.options | {"engine": "vllm"}
        assert dump_rows(tmp_path / "long", rows_of(100), max_seq_len=200, **flags).complete
        with pytest.raises(UsageError, match="uses the long LongRoPE factors"):
            dump_rows(tmp_path / "short", rows_of(100), **flags)
    assert hsdump.verify(tmp_path / "long", reference=True).faults == []
