"""`verify --teacher` on real weights: right states pass, and each wrong kind is named."""

import json
import os
from pathlib import Path

import pytest
import torch

import hsdump
from hsdump.dataset.states import StateReader
from hsdump.dataset.teacher.target import TargetFiles, has_norm
from hsdump.store.dump.folder import Dump
from support.commands import call
from support.dumps import miswrite, shared_dump
from support.models import SMOL, tiny_model

MODEL = os.getenv("TEACHER_MODEL", SMOL)
SAMPLE = 4 if MODEL == SMOL else 16  # the head's logits take most of these tests' time
CHATS = Path(__file__).parents[3] / "examples" / "chats.jsonl"


@pytest.fixture(scope="module")
def right(tmp_path_factory):
    root = tmp_path_factory.mktemp("teacher") / "dump"
    config = {"input_file": CHATS, "output_dir": root, "engine": "transformers"}
    assert hsdump.run(hsdump.RunConfig(model=MODEL, **config)).complete
    return root


def deepest(slots):
    return slots[max((slot for slot in slots if slot.isdecimal()), key=int)]


@pytest.mark.slow
@pytest.mark.parametrize("format", ["shards", "modelopt", "speculators"])
def test_right_states_pass_in_a_dump_and_in_a_bare_folder(right, tmp_path, capsys, format):
    dtype = {"shards": "int4", "modelopt": "bf16", "speculators": "fp8"}[format]
    root = tmp_path / "export"
    call(capsys, "export", right, "--format", format, "--dtype", dtype, "--output-dir", root)
    flags = []
    if format != "shards":
        for name in ("dump.json", "plan"):
            (root / name).rename(tmp_path / name)
        flags = ["--format", format, "--model", MODEL]
    checked = call(capsys, "verify", root, "--teacher", "--sample", SAMPLE, *flags)
    assert checked.status == 0 and "predict the next token" in checked.out, checked.out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda slots, norm: slots["pre"].roll(1, 0), "state of token t - 1"),
        (lambda slots, norm: slots["pre"].roll(-1, 0), "state of token t + 1"),
        (lambda slots, norm: norm.apply(slots["pre"]), "normed already"),
        (lambda slots, norm: deepest(slots), "another layer's"),
    ],
    ids=["late", "early", "normed", "another layer"],
)
def test_a_wrong_state_before_the_norm_is_named(right, tmp_path, change, words):
    norm = StateReader(Dump(right)).norm()
    miswrite(right, tmp_path / "wrong", lambda slots, _: {"pre": change(slots, norm)})
    (fault,) = hsdump.verify(tmp_path / "wrong", teacher=True, sample=SAMPLE).faults
    assert words in fault


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda slots, norm: slots["pre"], "lacks the final norm"),
        (lambda slots, norm: norm.apply(norm.apply(slots["pre"])), "applied twice"),
        (lambda slots, norm: norm.apply(slots["pre"]).roll(1, 0), "state of token t - 1"),
        (lambda slots, norm: norm.apply(deepest(slots)), "another layer's"),
    ],
    ids=["no norm", "doubled", "shifted", "another layer"],
)
def test_a_wrong_state_in_another_tools_files_is_named(right, tmp_path, change, words):
    reader = StateReader(dump := Dump(right))
    for conversation in dump.plan().read_unit(0):
        slots = reader.slots(0, conversation)
        tokens = {"input_ids": conversation.input_ids, "loss_mask": conversation.loss_mask}
        document = {name: torch.from_numpy(values).long() for name, values in tokens.items()}
        document["hidden_state"] = change(slots, reader.norm()).clone()
        torch.save(document, tmp_path / f"{conversation.id}.ckpt")
    (fault,) = hsdump.verify(
        tmp_path, teacher=True, format="eagle", model=MODEL, sample=SAMPLE
    ).faults
    assert words in fault


def test_random_tokens_prove_nothing_and_do_not_pass():
    (fault,) = hsdump.verify(shared_dump(), teacher=True).faults
    assert "not language that the model knows" in fault


def test_another_models_norm_is_noticed():
    (fault,) = hsdump.verify(shared_dump(), teacher=True, model=tiny_model(seed=1)).faults
    assert "is --model right?" in fault


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "llava"])
def test_only_the_files_of_the_head_and_the_norm_are_read(tmp_path, family):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    loader = AutoModelForImageTextToText if family == "llava" else AutoModelForCausalLM
    model = loader.from_pretrained(tiny_model(family))
    model.save_pretrained(tmp_path, max_shard_size=50_000)
    files = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    outside_blocks = {
        file for name, file in files.items() if not any(map(str.isdecimal, name.split(".")))
    }
    for file in set(files.values()) - outside_blocks:
        (tmp_path / file).unlink()
    target = TargetFiles(str(tmp_path))
    assert torch.equal(target.teacher().head.float(), model.get_output_embeddings().weight.float())
    assert torch.equal(target.embeddings().float(), model.get_input_embeddings().weight.float())
    assert target.norms()[0].weight.shape == target.embeddings().shape[1:]


def test_the_teacher_knows_its_norm_also_if_the_config_hides_eps():
    norms = TargetFiles(str(tiny_model())).norms()
    norm = StateReader(Dump(shared_dump())).norm()
    assert has_norm(norms, norm) and has_norm(norms, norm.model_copy(update={"eps": 1e-3}))
    assert not has_norm(norms, norm.model_copy(update={"bias": norm.weight}))
