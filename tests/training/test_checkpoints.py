"""A resume and a fine-tune keep a drafter's meaning, and a run ends with a servable folder."""

import json
import os
import shlex
import shutil
import signal
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import hsdump
from hsdump.cli.main import main
from hsdump.training.record import RunRecord
from support.data import token_row, token_rows
from support.models import tiny_model
from support.trainer_dumps import dump_rows
from support.training import DEPTH, draft_config, modelopt_words, train_words, with_tokenizer

pytestmark = pytest.mark.slow

TRAINERS = "speculators", "specforge", "modelopt"
FLAGS = "--layers", "eagle3,dflash,1,3,7", "--max-seq-len", 128
ROWS = token_rows(8, lengths=(12, 24))
LAYERS, EAGLE = [1, 3, 7], "eagle.eagle_architecture_config"


def tiny_target(folder, seed=0):
    return with_tokenizer(tiny_model(seed=seed, dtype="float32", num_hidden_layers=DEPTH), folder)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_target(tmp_path_factory.mktemp("base") / "model")


@pytest.fixture(scope="module")
def dump(model):
    return dump_rows(model.with_name("dump"), ROWS, *FLAGS, model=model)


@pytest.fixture(scope="module")
def tuned_dump(tmp_path_factory):
    """Of another model, and with other tokens."""
    model = tiny_target(tmp_path_factory.mktemp("tuned") / "model", seed=1)
    return dump_rows(model.with_name("dump"), token_rows(6, seed=7), *FLAGS, model=model)


def own_meaning(trainer, folder, model):
    """Words that give a drafter LAYERS and a vocabulary of 64 tokens."""
    eagle = {"eagle_aux_hidden_state_layer_ids": [0, 2, 6]}
    if trainer == "specforge":
        sizes = {"draft_vocab_size": 64, "eagle_config": eagle}
        return [draft_config(folder, model, "LlamaForCausalLMEagle3", **sizes)]
    if trainer == "modelopt":
        return [f"{EAGLE}.draft_vocab_size=64", f"{EAGLE}.eagle_aux_hidden_state_layer_ids=[0,2,6]"]
    return ["--draft-vocab-size", 64, "--target-layer-ids", *LAYERS]


@pytest.fixture(scope="module")
def trained(run, dump, model, tmp_path_factory):
    """Gives a finished run's folder and output, once for each trainer. Tests must not change it."""
    runs = {}

    def trained(trainer):
        if trainer not in runs:
            folder = tmp_path_factory.mktemp(trainer)
            words = train_words(trainer, dump, *own_meaning(trainer, folder, model))
            runs[trainer] = folder, run(folder, "hsdump", *words)
        return runs[trainer]

    return trained


def servable(folder):
    path = folder / "out/servable"
    return json.loads((path / "config.json").read_text()), load_file(path / "model.safetensors")


def record(folder):
    return RunRecord.load(folder / "out/from-hsdump")


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_run_validates_and_ends_with_a_servable_folder(trained, dump, model, trainer):
    folder, output = trained(trainer)
    config, weights = servable(folder)
    assert config["eagle_aux_hidden_state_layer_ids"] == LAYERS == list(record(folder).layers)
    assert len(weights["d2t"]) == len(weights["lm_head.weight"]) == 64
    assert "teacher-" not in json.dumps(config) and "yarn" not in json.dumps(config)
    (line,) = (line for line in output.splitlines() if line.startswith("vllm serve"))
    *command, speculative = shlex.split(line)
    assert command == ["vllm", "serve", str(model), "--speculative-config"]
    assert json.loads(speculative).items() >= {"model": str(folder / "out/servable")}.items()
    card = (folder / "out/servable/README.md").read_text()
    held = hsdump.open(folder / "out/from-hsdump/validation")
    assert line in card and f"{len(ROWS) - len(held)} trained on, and {len(held)} held out" in card
    assert {"speculators": "val/loss", "specforge": "eval/", "modelopt": "eval_loss"}[
        trainer
    ] in output


def test_specforges_own_export_serves_the_trained_layers(run, trained, model, tmp_path):
    def words(out):
        config = "--draft-config", out / "from-hsdump/draft-config.json"
        return "export", "--to", "hf", "--checkpoint", out, *config, "--embedding-source", model

    run(tmp_path, specforge_command, *words(trained("specforge")[0] / "out"), "--output-dir", "hf")
    config = json.loads((tmp_path / "hf/config.json").read_text())
    assert config["eagle_aux_hidden_state_layer_ids"] == LAYERS


def specforge_command(words):
    from specforge import cli

    return cli.main(words)


@pytest.mark.parametrize(
    ("trainer", "start", "has_record"),
    [
        ("speculators", "0", True),
        ("speculators", "servable", False),
        ("specforge", "", True),
        ("specforge", "servable", False),
    ],
)
def test_a_fine_tune_keeps_its_meaning_and_takes_the_new_teacher(
    run, trained, tuned_dump, tmp_path, trainer, start, has_record
):
    first = trained(trainer)[0]
    path = first / "out" / start
    if not has_record:  # as if someone else had trained it
        path = shutil.copytree(path, tmp_path / "theirs", ignore=shutil.ignore_patterns("hsdump*"))
    word = {"speculators": "--from-pretrained", "specforge": "model.draft_checkpoint_path"}[trainer]
    output = run(tmp_path, "hsdump", *train_words(trainer, tuned_dump, f"{word}={path}"))
    (_, before), (config, after) = servable(first), servable(tmp_path)
    assert "passed the proof of the teacher, against the engine's" in output
    assert config["eagle_aux_hidden_state_layer_ids"] == LAYERS
    assert torch.equal(before["d2t"], after["d2t"])
    assert (
        0.9
        < torch.cosine_similarity(*(w["fc.weight"].float().flatten() for w in (before, after)), 0)
        < 1
    )
    tuned = str(tuned_dump.with_name("model"))
    assert record(tmp_path).target.model == tuned
    assert (
        trainer != "speculators"
        or config["speculators_config"]["verifier"]["name_or_path"] == tuned
    )


def test_a_drafter_of_the_whole_vocabulary_can_be_served_and_fine_tuned(run, dump, tmp_path):
    run(tmp_path / "first", "hsdump", *train_words("specforge", dump, "training.max_steps=1"))
    assert "d2t" not in servable(tmp_path / "first")[1]  # vLLM would refuse it
    start = f"model.draft_checkpoint_path={tmp_path / 'first/out/servable'}"
    run(tmp_path, "hsdump", *train_words("specforge", dump, start, "training.max_steps=1"))


def test_modelopts_dflash_keeps_its_layers_in_a_fine_tune(run, dump, tuned_dump, tmp_path):
    words = modelopt_words("dflash", 1)
    layers = "dflash.dflash_architecture_config.target_layer_ids=[0,2]"
    run(tmp_path / "first", "hsdump", *train_words("modelopt", dump, *words, layers))
    start = f"dflash.dflash_init_checkpoint={tmp_path / 'first/out/servable'}"
    run(tmp_path, "hsdump", *train_words("modelopt", tuned_dump, *words, start))
    assert servable(tmp_path)[0]["eagle_aux_hidden_state_layer_ids"] == [1, 3]


@pytest.mark.parametrize(
    ("trainer", "words", "message"),
    [
        ("speculators", "--target-layer-ids 2 6 9", "has the layers 1,3,7, not 2,6,9"),
        ("speculators", "--draft-vocab-size 32", "vocabulary of size 64, not 32"),
        ("speculators", "--d2t-path other.npy", "other tokens in its draft vocabulary"),
        ("speculators", "--speculator-type dflash", "the algorithm eagle3, not dflash"),
        ("specforge", "model.aux_hidden_state_layer_ids=[1,5,8]", "has the layers 1,3,7, not"),
        ("specforge", "model.vocab_mapping_path=other.pth", "other tokens in its draft"),
        ("specforge", "training.batch_size=2", "SpecForge cannot resume"),
        ("modelopt", f"{EAGLE}.eagle_aux_hidden_state_layer_ids=[1,5,8]", "has the layers 1,3,7"),
        ("modelopt", f"{EAGLE}.draft_vocab_size=32", "vocabulary of size 64, not 32"),
        *((trainer, "", "was trained for other weights") for trainer in TRAINERS),
    ],
)
def test_what_a_resume_cannot_keep_is_refused(
    run, trained, dump, tuned_dump, tmp_path, trainer, words, message
):
    import numpy as np

    folder = trained(trainer)[0]
    np.save(folder / "other.npy", np.zeros(64, np.int64))
    torch.save({"d2t": torch.zeros(64, dtype=torch.long)}, folder / "other.pth")
    given = train_words(trainer, dump if words else tuned_dump, *words.split())
    assert message in run(folder, "hsdump", *given, status=2).splitlines()[-1]


def test_a_resume_needs_its_layers_in_the_dump(run, trained, model, tmp_path):
    other = dump_rows(tmp_path / "dump", ROWS, "--max-seq-len", 128, model=model)
    output = run(trained("speculators")[0], "hsdump", *train_words("speculators", other), status=2)
    assert "has no layer 1" in output and "Those are the layers of" in output


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_finished_run_says_what_to_do_with_new_rows(run, trained, model, tmp_path, trainer):
    grown = dump_rows(tmp_path / "dump", ROWS + token_rows(3, seed=4), *FLAGS, model=model)
    output = run(trained(trainer)[0], "hsdump", *train_words(trainer, grown), status=2)
    assert "3 conversations are new" in output and "To train on them," in output


def test_no_row_changes_sides_when_the_dump_grows(run, model, tmp_path):
    held = []
    for epochs, rows in enumerate([ROWS[:3], ROWS + token_rows(20, seed=4, lengths=(12, 14))], 1):
        root = dump_rows(tmp_path / "dump", rows, *FLAGS, model=model)
        words = train_words(
            "speculators", root, "--epochs", epochs, flags=["--holdout", epochs / 5]
        )
        run(tmp_path, "hsdump", *words)
        held.append(set(hsdump.open(tmp_path / "out/from-hsdump/validation").ids))
    assert held[0] == held[1] & {"c0", "c1", "c2"} != set() and len(held[1]) > len(held[0])
    assert sum(each.train for each in record(tmp_path).sources.values()) == 28 - len(held[1])


def test_a_resume_inside_an_epoch_keeps_to_its_rows(run, model, tmp_path):
    for steps, rows in (2, ROWS), (4, ROWS + token_rows(3, seed=4)):
        root = dump_rows(tmp_path / "dump", rows, *FLAGS, model=model)
        words = "training.total_steps=4", f"training.max_steps={steps}"
        output = run(tmp_path, "hsdump", *train_words("specforge", root, *words))
    assert "this run keeps to its own" in output and "step 3:" in output and "step 2:" not in output


def stop_in_second_epoch(words):
    from speculators.train.trainer import Trainer

    def train_epoch(trainer, epoch, own=Trainer.train_epoch):
        if epoch:
            os.kill(os.getpid(), signal.SIGTERM)
        own(trainer, epoch)

    with mock.patch.object(Trainer, "train_epoch", train_epoch):
        return main(words)


def in_python(words):
    config = hsdump.TrainConfig(
        trainer="speculators", dump=words[0], servable_only=True, trainer_args=words[1:]
    )
    result = hsdump.train(config)
    assert result.checkpoint.name == "0" and result.serve_command[:2] == ["vllm", "serve"]
    assert result.servable == result.output_dir / "servable"


def test_a_stopped_run_gets_its_folder_and_save_best_keeps_the_record(run, dump, tmp_path):
    words = train_words("speculators", dump, "--epochs", 3, "--save-best")
    assert "--servable-only" in run(tmp_path, stop_in_second_epoch, *words, status=1)
    assert not (tmp_path / "out/servable").exists()
    run(tmp_path, in_python, dump, "--save-path", "out")
    best = load_file(tmp_path / "out/0/model.safetensors")
    assert torch.equal(servable(tmp_path)[1]["fc.weight"], best["fc.weight"])


def test_a_folder_in_the_way_of_servable_is_left_alone(run, dump, tmp_path):
    (tmp_path / "out/servable").mkdir(parents=True)
    (tmp_path / "out/servable/mine").touch()
    assert "is in the way" in run(tmp_path, "hsdump", *train_words("specforge", dump), status=2)


def test_a_row_that_dflash_cannot_use_is_left_out_and_counted(run, model, tmp_path):
    single = token_row("single", list(range(40, 60))) | {"loss_mask": [1, 0] * 10}
    root = dump_rows(tmp_path / "dump", [*ROWS[:3], single], *FLAGS, model=model)
    words = "training.strategy=dflash", "model.mask_token_id=0"
    output = run(tmp_path, "hsdump", *train_words("specforge", root, *words))
    assert "Leaving out 1 of 4 conversations" in output and "step 2:" in output
    assert servable(tmp_path)[0]["dflash_config"]["mask_token_id"] == 0
