"""The teacher inside each trainer's first loss is the target's own. A wrong one stops the run."""

import dataclasses
import functools
import importlib
import json
import os
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import hsdump
from hsdump.cli.main import main
from hsdump.training.teacher.folder import TeacherFolder
from support.data import token_rows
from support.lora import make_adapter
from support.models import edited_model, tiny_model
from support.trainer_dumps import dump_rows, export_dump, saved_flags
from support.training import (
    DEPTH,
    SPECULATORS,
    draft_config,
    modelopt_words,
    stock_speculators,
    target_model,
    train_words,
    with_tokenizer,
)

pytestmark = pytest.mark.slow

TRAINERS = "speculators", "specforge", "modelopt"
(ROW,) = token_rows(1, lengths=(32, 32))
FAMILIES = {
    "llama": ("llama", {}),
    "tied": ("qwen3", {"tie_word_embeddings": True}),
    "gemma3": ("gemma3_text", {}),  # its norm applies 1 + w
    "qwen3.5": ("qwen3_5", {"initializer_range": 0.05}),  # the same, inside a multimodal model
    "granite": ("granite", {"logits_scaling": 0.25}),
    "capped": ("gemma2", {"final_logit_softcapping": 1.0}),
    "multimodal": ("llava", {}),
    "cohere": ("cohere2_moe", {"logit_scale": 2.0}),  # its norm subtracts the mean
    "biased": ("phi", {}),  # its norm and its head have a bias
    "adapter": ("llama", {}),
}


@dataclasses.dataclass
class Target:
    model: object
    dump: object
    logits: torch.Tensor  # for ROW, by Transformers


def head_adapter(model, folder, seed=0):
    path = make_adapter(model, folder) / "adapter_model.safetensors"
    random = functools.partial(torch.randn, generator=torch.Generator().manual_seed(seed))
    head = {"A": 0.1 * random(4, 128), "B": 0.1 * random(512, 4)}
    own = {f"base_model.model.lm_head.lora_{name}.weight": each for name, each in head.items()}
    save_file(load_file(path) | own, path)
    config = json.loads((folder / "adapter_config.json").read_text())
    config["target_modules"].append("lm_head")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    @functools.cache
    def target(name):
        from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

        folder, (family, settings) = tmp_path_factory.mktemp("target"), FAMILIES[name]
        tiny = tiny_model(family, dtype="float32", num_hidden_layers=DEPTH, **settings)
        model, flags = with_tokenizer(tiny, folder / "model"), ["--layers", "eagle3,dflash"]
        has_tower = "vision_config" in json.loads((model / "config.json").read_text())
        own = AutoModelForImageTextToText if has_tower else AutoModelForCausalLM
        own = own.from_pretrained(model)
        if name == "adapter":
            from peft import PeftModel

            flags += ["--lora", f"tuned={head_adapter(model, folder / 'adapter')}"]
            own = PeftModel.from_pretrained(own, folder / "adapter")
        dump = dump_rows(folder / "dump", [ROW], *flags, "--max-seq-len", 128, model=model)
        with torch.no_grad():
            return Target(model, dump, own(torch.tensor([ROW["input_ids"]])).logits[0])

    return target


def until_first_loss(words):
    """Run `hsdump train` or stock speculators, and save the teacher inside its first loss."""
    from modelopt.torch.speculative.plugins import hf_dflash, hf_eagle
    from specforge.algorithms.common.dflash_family_model import OnlineDSparkModel

    def save(distributions):
        torch.save(distributions.float().flatten(0, -2), "teacher.pt")
        os._exit(0)

    def dspark(model, *args, own=OnlineDSparkModel._dspark_objective_chunk_terms):
        with mock.patch("torch.softmax", lambda logits, dim: save(logits.softmax(-1)[args[4]])):
            own(model, *args)

    def dflash(model, *args, own=hf_dflash.HFDFlashModel._teacher_logits, **others):
        save(own(model, *args, **others).softmax(-1))

    spies = {
        "speculators.models.eagle3.core.compute_metrics": lambda _, t, *__, **___: save(
            t.softmax(-1)
        ),
        "speculators.models.dflash.core.compute_metrics": (
            lambda _, t, mask, *__, **___: save(t.softmax(-1)[mask.bool()])
        ),
        "specforge.algorithms.eagle3.model._compute_target_p": lambda target, **_: save(
            target.softmax(-1)
        ),
    }
    for name, spy in spies.items():
        mock.patch(name, spy).start()
    hf_eagle.HFEagleModel._eagle_loss = lambda _, distributions, *__: save(distributions)
    hf_dflash.HFDFlashModel._teacher_logits = dflash
    OnlineDSparkModel._dspark_objective_chunk_terms = dspark
    (main if words[0] == "train" else stock_speculators)(words)
    return 1


def first_teacher(run, folder, trainer, dump, *words):
    output = run(
        folder, until_first_loss, *train_words(trainer, dump, *words, flags=["--holdout", 0])
    )
    assert "passed the proof of the teacher" in output
    return torch.load(folder / "teacher.pt")


def assert_teaches(found, target):
    """EAGLE-3's row t is taught what the target predicts at token t + 1."""
    wanted = target.logits[1:].softmax(-1)
    assert (found[: len(wanted)] - wanted).abs().sum(1).max() / 2 < 0.01


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize("family", FAMILIES)
def test_eagle3_is_taught_the_targets_own_distribution(run, targets, tmp_path, family, trainer):
    target = targets(family)
    assert_teaches(first_teacher(run, tmp_path, trainer, target.dump), target)


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize("family", ["capped", "biased"])
def test_so_is_the_dflash_family(run, targets, tmp_path, family, trainer):
    target, sizes = targets(family), {"block_size": 4, "dflash_config": {"markov_rank": 8}}
    dspark = draft_config(tmp_path, tiny_model("qwen3"), "DSparkDraftModel", **sizes)
    words = {
        "speculators": ["--speculator-type", "dflash", "--num-layers", 1],
        "specforge": ["training.strategy=dspark", "model.mask_token_id=0", dspark],
        "modelopt": modelopt_words("dflash"),
    }[trainer]
    found = first_teacher(run, tmp_path, trainer, target.dump, *words)
    distances = torch.cdist(found, target.logits.softmax(-1), p=1).min(1).values / 2
    assert len(found) > 8 and distances.max() < 0.01


def test_a_draft_vocabulary_gets_its_tokens_bias(run, targets, tmp_path):
    target = targets("biased")
    found = first_teacher(run, tmp_path, "speculators", target.dump, "--draft-vocab-size", 64)
    config = hsdump.VocabConfig(
        dump=target.dump, size=64, format="modelopt", output_dir=tmp_path / "v"
    )
    assert_teaches(
        found, dataclasses.replace(target, logits=target.logits[:, hsdump.vocab(config).token_ids])
    )


def test_a_node_needs_only_the_few_tensors_and_they_may_be_quantized(run, targets, tmp_path):
    def keep_few_and_quantize(weights):
        for name in [name for name in weights if ".layers." in name]:
            del weights[name]
        head = weights["lm_head.weight"]
        weights["lm_head.weight_scale"] = scales = head.abs().amax(1, keepdim=True) / 127
        weights["lm_head.weight"] = (head / scales).round().to(torch.int8)

    target = targets("llama")
    copy = edited_model(target.model, tmp_path / "copy", keep_few_and_quantize)
    words = f"model.target_model_path={copy}"
    assert_teaches(first_teacher(run, tmp_path, "specforge", target.dump, words), target)


def test_a_model_of_the_hub_is_read_at_the_dumps_commit(run, targets, tmp_path):
    target, repository = targets("llama"), tmp_path / "hub/models--example--tiny"
    shutil.copytree(target.model, repository / "snapshots" / ("a" * 40))
    with_tokenizer(tiny_model(seed=1), repository / "snapshots" / ("b" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("b" * 40)
    files = "--input-file", next(target.dump.parent.glob("*.jsonl")), "--output-dir", "dump"
    model = "--model", "example/tiny", "--revision", "a" * 40, "--engine", "transformers"
    run(tmp_path, offline, "run", *model, *files, "--max-seq-len", 128)
    output = run(tmp_path, offline, *train_words("speculators", "dump", flags=["--holdout", 0]))
    (folder,) = tmp_path.glob("out/from-hsdump/teacher-*")
    head = load_file(target.model / "model.safetensors")["lm_head.weight"]
    assert torch.equal(TeacherFolder.open(folder).teacher.head, head)
    assert f"vllm serve example/tiny --revision {'a' * 40} --speculative-config" in output


def offline(words):
    constants = "huggingface_hub.constants"
    with mock.patch.multiple(constants, HF_HUB_CACHE=os.path.abspath("hub"), HF_HUB_OFFLINE=True):
        return main(words)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def scaled(name, factor):
    return lambda weights: weights[name].mul_(factor)


@pytest.mark.parametrize(
    ("family", "weights", "config", "cause"),
    [
        ("llama", scaled("model.norm.weight", 1.1), {}, "its final norm is not the dump's"),
        ("granite", None, {"logits_scaling": 1}, "a scale of 0.25 times"),
        ("capped", None, {"final_logit_softcapping": None}, "soft cap"),
        (
            "llama",
            lambda w: w["lm_head.weight"].add_(w["model.embed_tokens.weight"] / 50),
            {},
            "another revision",
        ),
        (
            "adapter",
            None,
            {"the copy": "is taken for the merged model"},
            "lacks the dump's LoRA adapter",
        ),
    ],
)
def test_wrong_files_of_the_target_stop_the_run(
    run, targets, tmp_path, family, weights, config, cause
):
    target = targets(family)
    other = edited_model(target.model, tmp_path / "other", weights or (lambda _: None))
    edit_json(other / "config.json", **config)
    words = train_words(
        "speculators", target.dump, "--verifier-name-or-path", other, flags=["--holdout", 0]
    )
    output = run(tmp_path, "hsdump", *words, status=1)
    assert "fails the proof of the teacher" in output and cause in output
    assert not list(tmp_path.glob("out/**/*.safetensors"))


def with_fault(words):
    """Spoil the teacher on the trainer's side of the proof, as a mistake of an adapter would."""
    fault, _, trainer = words[:3]
    module = importlib.import_module(f"hsdump.training.trainers.{trainer}")
    if trainer != "speculators":
        module = importlib.import_module(f"{module.__name__}_run")
    convert, last = module.to_sample, {"hidden_states", "pre_norm_states"}
    spoil = {"shifted row": lambda s: s.roll(1, 0), "norm": lambda s: s * torch.linspace(1, 2, 128)}
    if fault in spoil:
        module.to_sample = lambda *args: convert(
            *args[:-1], {k: spoil[fault](v) if k in last else v for k, v in args[-1].items()}
        )
    elif fault == "revision":  # the trainer loads another head than the one that was proven
        opened = TeacherFolder.open

        def open_another(path):
            def edit(weights):
                weights["lm_head.weight"] += weights["model.embed_tokens.weight"] / 10

            return dataclasses.replace(
                opened(path), path=edited_model(path, path.with_name("other"), edit)
            )

        TeacherFolder.open = open_another
    else:  # the hook that applies the scale and the cap is lost
        torch.nn.Module.register_forward_hook = lambda *_: None
    return main(words[1:])


@pytest.mark.parametrize(
    ("fault", "family", "trainer", "cause"),
    [
        *(("shifted row", "llama", trainer, "the rows are shifted") for trainer in TRAINERS),
        *(("norm", "llama", trainer, "another final norm") for trainer in TRAINERS),
        *(("revision", "llama", trainer, "the head has other weights") for trainer in TRAINERS),
        ("scale", "granite", "speculators", "a scale of 0.25 times"),
        ("cap", "capped", "specforge", "soft cap"),
    ],
)
def test_a_wrong_teacher_in_the_trainer_stops_the_run(
    run, targets, tmp_path, fault, family, trainer, cause
):
    as_on_a_gpu = ["model.torch_dtype=bfloat16"] if trainer == "specforge" else []
    words = train_words(trainer, targets(family).dump, *as_on_a_gpu, flags=["--holdout", 0])
    output = run(tmp_path, with_fault, fault, *words, status=1)
    assert f"{trainer} fails the proof of the teacher" in output and cause in output
    assert not (tmp_path / "out/from-hsdump/run.json").exists()


def test_without_a_known_state_the_weights_must_be_the_dumps(run, targets, tmp_path):
    model = targets("llama").model
    dump = dump_rows(tmp_path / "dump", [ROW], "--skip-proofs", "--max-seq-len", 128, model=model)
    other = edited_model(model, tmp_path / "other", scaled("lm_head.weight", -1))
    words = "specforge", dump, f"model.target_model_path={other}"
    output = run(tmp_path, "hsdump", *train_words(*words, flags=["--holdout", 0]), status=1)
    assert "its weights are not those that made the dump" in output
    run(tmp_path, "hsdump", *train_words(*words, flags=["--holdout", 0, "--skip-proofs"]))


def test_other_weights_under_the_dumps_own_name_stop_the_run(run, targets, tmp_path):
    model = shutil.copytree(targets("llama").model, tmp_path / "model")
    dump = dump_rows(tmp_path / "dump", [ROW], "--max-seq-len", 128, model=model)
    shutil.rmtree(model)
    edited_model(targets("llama").model, model, scaled("model.layers.3.mlp.up_proj.weight", 2))
    words = train_words("specforge", dump, flags=["--holdout", 0])
    assert "not those that made the dump" in run(tmp_path, "hsdump", *words, status=1)


def test_mtp_gets_the_state_after_the_norm(run, tmp_path):
    dump = dump_rows(tmp_path / "dump", [ROW], model=target_model(tmp_path / "model"))
    words = train_words("speculators", dump, "--speculator-type", "mtp", flags=["--holdout", 0])
    run(tmp_path, until_mtp_forward, *words)
    (item,) = hsdump.open(dump)
    assert torch.equal(torch.load(tmp_path / "states.pt")[0, :32], item["hidden_states"].float())


def until_mtp_forward(words):
    def save(_, hidden_states, **__):
        torch.save(hidden_states, "states.pt")
        os._exit(0)

    with mock.patch("speculators.models.mtp.core.MTPDraftModel.forward", save):
        return main(words) or 1


def test_a_pair_that_the_trainer_cannot_build_is_refused_in_one_line(run, targets, tmp_path):
    words = "speculators", targets("llama").dump, "--speculator-type", "mtp"
    output = run(tmp_path, "hsdump", *train_words(*words, flags=["--holdout", 0]), status=2)
    assert "mtp.* weights" in output.splitlines()[-1] and "Traceback" not in output


@pytest.mark.parametrize("family", ["llama", "gemma3", "granite", "adapter"])
def test_an_export_gives_the_stock_trainer_the_right_teacher(run, targets, tmp_path, family):
    target = targets(family)
    rows = [ROW, ROW | {"id": "to validate on"}]
    flags = ["--lora", f"tuned={target.model.with_name('adapter')}"] if family == "adapter" else []
    root = dump_rows(tmp_path / "dump", rows, *flags, model=target.model)
    flags = saved_flags(export_dump(root, tmp_path / "export", "speculators"))
    assert (str(target.model) in flags) == (family == "llama")
    run(tmp_path, until_first_loss, *flags, *SPECULATORS, "--train-data-ratio", 0.5)
    assert_teaches(torch.load(tmp_path / "teacher.pt"), target)


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("capped", "specforge --layers eagle3", "the soft cap"),
        ("granite", "modelopt", "lose the scale"),
        ("cohere", "speculators", "a Llama's final norm"),
        ("llama", "speculators --layers final", "give MTP the state before the norm"),
    ],
)
def test_files_with_a_wrong_teacher_get_no_flags(targets, tmp_path, capsys, family, flags, message):
    target, flags = targets(family), flags.split()
    export_dump(target.dump, tmp_path / "export", *flags, status=2)
    assert message in capsys.readouterr().err and not (tmp_path / "export").exists()
    root = dump_rows(tmp_path / "dump", [ROW], "--format", *flags, model=target.model)
    assert message in capsys.readouterr().out and not (root / "trainer_flags.txt").exists()
