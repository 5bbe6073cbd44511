"""`hsdump train` with the real trainers, from fp8 shards that share prefixes and join presets."""

import json
import math
import os
import subprocess
import sys
from importlib import resources

import pytest
from safetensors.torch import load

import hsdump
from support import training
from support.data import token_rows
from support.servers import free_port
from support.trainer_dumps import dump_rows, export_dump, hsdump_cli, saved_flags
from support.training import SPECFORGE, SPECULATORS, draft_config, modelopt_words
from support.watching import snapshot

pytestmark = pytest.mark.slow

EAGLE3, DFLASH = [2, 6, 9], [2, 4, 6, 8, 10]
SCRIPT = "--script", training.MODELOPT_SCRIPT
ALL_ROWS = "--holdout", 0  # as the stock trainer takes them


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return training.target_model(tmp_path_factory.mktemp("target") / "model")


@pytest.fixture(scope="module")
def dump(model, rows, tmp_path_factory):
    flags = "--layers", "eagle3,dflash", "--dtype", "fp8", "--max-seq-len", 128
    root = dump_rows(tmp_path_factory.mktemp("train") / "dump", rows, *flags, model=model)
    status, before = hsdump.status(root), snapshot(root)
    assert status.stored_rows < status.planned_tokens
    yield root
    assert snapshot(root) == before


def exported(dump, folder, format, layers, dtype="fp32"):
    """The flags of an export, with those of its draft vocabulary."""
    root = export_dump(dump, folder / "export", format, "--layers", layers, "--dtype", dtype)
    return saved_flags(root), hsdump.vocab(hsdump.VocabConfig(dump=root, size=128)).advice.words


def on_the_rows_of(run_folder, export):
    """Flags that give stock speculators an export's rows, split as a run has split them."""
    from datasets import load_from_disk

    held, ids = hsdump.open(run_folder / "out/from-hsdump/validation").ids, hsdump.open(export).ids
    rows, root = load_from_disk(export), export.with_name("reordered")
    names = list(rows.with_format(None)["conversation_id"])
    order = [names.index(name) for name in sorted(ids, key=held.__contains__)]
    if not root.exists():
        rows.select(order).save_to_disk(root)
        (root / "hidden_states").mkdir()
        for new, old in enumerate(order):
            source = export / f"hidden_states/hs_{old}.safetensors"
            (root / f"hidden_states/hs_{new}.safetensors").symlink_to(source)
    return "--data-path", root, "--train-data-ratio", (len(ids) - len(held) + 0.5) / len(ids)


def assert_took_steps(losses):
    assert len(losses) >= 2 and all(math.isfinite(loss) and loss > 0 for loss in losses)


def assert_servable_or_said(folder, output, is_servable):
    said = output.startswith("warning: vLLM cannot serve")
    assert (folder / "out/servable/model.safetensors").exists() == is_servable != said


def test_speculators_matches_its_export_and_resumes(run, dump, tmp_path):
    flags, vocabulary = exported(dump, tmp_path, "speculators", "eagle3")
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    for epochs, workers in (1, 0), (2, 1):
        words = *SPECULATORS, "--draft-vocab-size", 128, "--epochs", epochs
        output = run(
            ours, "hsdump", "train", "speculators", dump, "--", *words, "--num-workers", workers
        )
        rows = on_the_rows_of(ours, tmp_path / "export")
        run(theirs, "speculators", *flags, *vocabulary, *words, *rows)
        results = [training.speculators_result(folder, epochs - 1) for folder in (ours, theirs)]
        assert results[0] == results[1]
    assert "Resuming" in output and results[0] != training.speculators_result(ours, 0)


def test_speculators_matches_its_export_under_torchrun(run, dump, tmp_path):
    flags, _ = exported(dump, tmp_path, "speculators", "eagle3")
    words = [*map(str, SPECULATORS), "--epochs", "1", "--train-data-ratio", "0.7"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    done = subprocess.run(
        [*torchrun, "-m", "hsdump", "train", "speculators", dump, "--", *words],
        cwd=tmp_path,
        env=os.environ | training.QUIET,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    assert done.stdout.count("vllm serve") == 1
    rows = on_the_rows_of(tmp_path, tmp_path / "export")
    run(tmp_path / "theirs", "speculators", *flags, *words, *rows, ranks=2)
    assert training.speculators_result(tmp_path) == training.speculators_result(tmp_path / "theirs")


@pytest.mark.parametrize(
    ("algorithm", "more", "layers"),
    [
        ("eagle3", ["--fc-norm", "--no-norm-before-fc"], EAGLE3),  # EAGLE-3.1
        ("peagle", ["--num-depths", 2], EAGLE3),
        *(
            (name, ["--num-layers", 1], DFLASH)
            for name in ("dflash", "dflash2", "dspark", "xpress")
        ),
        ("mtp", [], None),
    ],
)
def test_each_algorithm_of_speculators_takes_steps(run, dump, tmp_path, algorithm, more, layers):
    words = *SPECULATORS, "--epochs", 1, "--max-steps", 2, "--speculator-type", algorithm, *more
    output = run(tmp_path, "hsdump", "train", "speculators", dump, "--", *words)
    assert_servable_or_said(tmp_path, output, algorithm != "xpress")
    metrics, weights = training.speculators_result(tmp_path)
    config = json.loads((tmp_path / "out/0/config.json").read_text())
    assert next((v for k, v in config.items() if k.endswith("state_layer_ids")), None) == layers
    assert 0 < metrics["loss_epoch"] < math.inf
    assert all(tensor.isfinite().all() for tensor in load(weights).values())


def test_a_pretrained_drafter_gets_the_layers_that_it_names(run, dump, tmp_path):
    train = "hsdump", "train", "speculators", dump, "--", *SPECULATORS, "--epochs", 1
    run(tmp_path / "first", *train, "--target-layer-ids", 4, 8, "--dry-run")
    config = tmp_path / "first/out/config.json"
    run(tmp_path / "second", *train, "--from-pretrained", config.parent, "--max-steps", 1)
    assert load(training.speculators_result(tmp_path / "second")[1])["fc.weight"].shape[1] == 256
    served = json.loads((tmp_path / "second/out/servable/config.json").read_text())
    assert served["transformer_layer_config"]["num_aux_hidden_states"] == 2
    values = json.loads(config.read_text()) | {"eagle_aux_hidden_state_layer_ids": [4, 7]}
    config.write_text(json.dumps(values))
    output = run(tmp_path / "third", *train, "--from-pretrained", config.parent, status=2)
    assert "has no layer 7" in output


def test_a_trainer_takes_steps_from_a_view_of_two_dumps(run, dump, model, tmp_path):
    flags = "--layers", "eagle3,dflash", "--max-seq-len", 128
    other = dump_rows(tmp_path / "other", token_rows(8, seed=5), *flags, model=model)
    assert hsdump_cli("select", dump, other, "--output-dir", tmp_path / "v", "--holdout", 0.25) == 0
    words = f"data.eval_hidden_states_path={tmp_path / 'v/validation'}", "training.eval_interval=5"
    words = *SPECFORGE, *words, "training.ttt_length=2"
    output = run(tmp_path, "hsdump", "train", "specforge", tmp_path / "v/train", "--", *words)
    losses = training.specforge_losses(output)
    assert len(losses) == len(hsdump.open(tmp_path / "v/train")) > 12 and "eval/" in output
    assert_took_steps(losses)


def test_modelopt_matches_its_export_and_resumes(run, dump, tmp_path):
    flags, vocabulary = exported(dump, tmp_path, "modelopt", "eagle3")
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    workers = "training.dataloader_num_workers=2", "training.dataloader_in_order=true"
    for steps in 2, 4:
        words = *modelopt_words("eagle3", steps), *workers, vocabulary[1]
        words = *words, "training.training_seq_len=128"
        run(ours, "hsdump", "train", "modelopt", dump, *SCRIPT, *ALL_ROWS, "--", *words)
        run(theirs, "modelopt", *flags, *vocabulary, *words)
        losses = training.modelopt_losses(ours)
        assert len(losses) == steps and losses == training.modelopt_losses(theirs)
    assert_took_steps(losses)


@pytest.mark.parametrize("recipe", ["dflash", "dflash2", "domino", "dspark"])
def test_each_recipe_of_modelopt_takes_steps(run, dump, tmp_path, recipe):
    stock = resources.files("modelopt_recipes") / f"general/speculative_decoding/{recipe}.yaml"
    lines = [line for line in stock.read_text().splitlines() if "warmup_ratio:" not in line]
    (tmp_path / "own.yaml").write_text("\n".join(lines))  # Transformers has dropped that setting
    words = *modelopt_words(recipe, 2), "--config", "own.yaml"
    output = run(tmp_path, "hsdump", "train", "modelopt", dump, *SCRIPT, "--", *words)
    assert_servable_or_said(tmp_path, output, recipe != "domino")
    assert "eval_loss" in output
    assert_took_steps(training.modelopt_losses(tmp_path))


def test_specforge_matches_its_export_and_resumes(run, dump, model, tmp_path):
    flags, vocabulary = exported(dump, tmp_path, "specforge", "eagle3", "bf16")
    small = {"model_type": "llama", "draft_vocab_size": 128}
    words = *SPECFORGE, draft_config(tmp_path, model, "LlamaForCausalLMEagle3", **small)
    words = *words, "training.ttt_length=2", "training.total_steps=6", "training.save_interval=3"
    words = *words, "model.torch_dtype=bfloat16"
    (stock := tmp_path / "run.json").write_text(
        json.dumps({"model": {"target_model_path": "-"}, "data": {"hidden_states_path": "-"}})
    )
    stock = "specforge", "train", "-c", stock, *flags, *vocabulary, *words
    theirs = training.specforge_losses(run(tmp_path / "theirs", *stock, "training.max_steps=6"))
    train = "hsdump", "train", "specforge", dump, *ALL_ROWS, "--", *words
    first = run(tmp_path, *train, "training.max_steps=3")
    rest = run(tmp_path, *train, "training.max_steps=6", "training.resume_from=out")
    assert len(theirs) == 6 and training.specforge_losses(first + rest) == theirs
    written = json.loads((tmp_path / "out/from-hsdump/draft-config.json").read_text())
    assert written["eagle_config"] == {"eagle_aux_hidden_state_layer_ids": [1, 5, 8]}


@pytest.mark.parametrize(
    ("strategy", "architecture", "own"),
    [
        ("dflash", None, None),
        ("domino", "DominoDraftModel", {"emb_dim": 16, "gru_hidden_dim": 16}),
        ("dspark", "DSparkDraftModel", {"markov_rank": 8, "enable_confidence_head": True}),
    ],
)
def test_each_strategy_of_specforge_takes_steps(
    run, dump, model, tmp_path, strategy, architecture, own
):
    words = [*SPECFORGE, f"training.strategy={strategy}", "training.max_steps=2"]
    words += ["model.mask_token_id=0"]
    if architecture:
        words += [draft_config(tmp_path, model, architecture, block_size=4, dflash_config=own)]
    ranks = 0 if architecture else 2
    output = run(tmp_path, "hsdump", "train", "specforge", dump, "--", *words, ranks=ranks)
    assert_servable_or_said(tmp_path, output, strategy != "domino")
    assert_took_steps(training.specforge_losses(output))
    written = json.loads((tmp_path / "out/from-hsdump/draft-config.json").read_text())
    assert written["dflash_config"]["target_layer_ids"] == [layer - 1 for layer in DFLASH]
