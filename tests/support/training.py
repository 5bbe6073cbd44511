"""Running the real trainers, each time in a fresh fork of a process that has imported them."""

import contextlib
import importlib
import json
import multiprocessing
import os
import re
import shutil
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

from support.masks import save_byte_tokenizer
from support.models import edited_model, tiny_model

DEPTH = 12  # so `eagle3` is layers 2, 6 and 9, and `dflash` 2, 4, 6, 8 and 10
MODELOPT_SCRIPT = Path(
    os.getenv("MODELOPT_SCRIPT") or Path(__file__).parent / "modelopt_script" / "main.py"
)
_PRELOADED = (
    "hsdump.training.train",
    "hsdump.jobs.score.score",
    "speculators.train.cli",
    "specforge.launch",
    "specforge.algorithms.eagle3.model",
    "modelopt.recipe",
    "transformers.trainer",
    *(f"hsdump.training.trainers.{name}_run" for name in ("speculators", "specforge", "modelopt")),
)


def target_model(folder):
    """A tiny Qwen3 with a tokenizer, and with the weights of an MTP layer."""
    import torch

    def add_mtp(weights):
        first = {n: w.clone() for n, w in weights.items() if n.startswith("model.layers.0.")}
        weights |= {name.replace("model.", "mtp.", 1): value for name, value in first.items()}
        for name in "norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding":
            weights[f"mtp.{name}.weight"] = torch.ones(128)
        weights["mtp.fc.weight"] = torch.eye(128, 256)

    source = tiny_model("qwen3", dtype="float32", num_hidden_layers=DEPTH)
    save_byte_tokenizer(edited_model(source, folder, add_mtp))
    return folder


@contextlib.contextmanager
def trainer_runner():
    """Yields `run(folder, program, *words)`: a name or a function. It returns what was printed."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:

        def run(folder, program, *words, ranks=0, status=0):
            folder.mkdir(exist_ok=True)
            statuses = pool.submit(_fork, folder, program, list(map(str, words)), ranks).result()
            output = (folder / "output-0").read_text()
            assert set(statuses) == {status}, output[-4000:]
            return output

        yield run


def _fork(folder, program, words, ranks):
    from support.servers import free_port

    os.environ |= QUIET
    multiprocessing.set_start_method("fork", force=True)  # as in a process that was not spawned
    for name in _PRELOADED:
        importlib.import_module(name)
    group = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    children = []
    for rank in range(ranks or 1):
        if child := os.fork():
            children.append(child)
            continue
        status = 1
        try:
            os.chdir(folder)
            log = os.open(f"output-{rank}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
            os.dup2(log, 1), os.dup2(log, 2)
            if ranks:
                os.environ |= group | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            status = _PROGRAMS.get(program, program)(words) or 0
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush(), sys.stderr.flush()
            os._exit(status)
    return [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]


def _hsdump(words):
    from hsdump.cli.main import main

    return main(words)


def stock_speculators(words):
    from speculators.train import cli
    from speculators.train.config import TrainConfig

    from hsdump.training.trainers import on_cpu

    flags = [f"--{n.replace('_', '-')}={v}" for n, v in on_cpu.SPECULATORS_SETTINGS.items()]
    with on_cpu.speculators_on_cpu():
        cli.main(TrainConfig.resolve([*flags, *words]))


def _specforge(words):
    from specforge import cli

    from hsdump.training.trainers import on_cpu

    overrides = [f"{name}={value}" for name, value in on_cpu.SPECFORGE_SETTINGS.items()]
    with on_cpu.specforge_on_cpu():
        return cli.main([*words[:3], *overrides, *words[3:]])  # after `train -c FILE`


def _modelopt(words):
    """It takes the files as the file system lists them. Here that is the order of the input."""
    import hsdump

    def in_input_order(root, pattern):
        files = {path.stem: path for path in root.glob(f"**/{pattern}")}
        return [files[name] for name in hsdump.open(root).ids]

    sys.path.insert(0, str(MODELOPT_SCRIPT.parent))
    sys.argv[1:] = words
    main = importlib.import_module("main")
    main.HfTrainingArguments.__module__ = "main"
    with mock.patch.object(Path, "rglob", in_input_order):
        main.train()


_PROGRAMS = {
    "hsdump": _hsdump,
    "speculators": stock_speculators,
    "specforge": _specforge,
    "modelopt": _modelopt,
}
# Compiling takes minutes on a CPU, and the ranks must talk on loopback.
QUIET = {"TORCHDYNAMO_DISABLE": "1", "GLOO_SOCKET_IFNAME": "lo"}

SPECULATORS = "--total-seq-len", 128, "--mask-token-id", 0, "--save-path", "out", "--max-anchors", 8
SPECFORGE = "output_dir=out", "training.log_interval=1", "training.num_anchors=8"


def modelopt_words(recipe, steps=4):
    mode = "eagle" if recipe == "eagle3" else "dflash"
    shape = "num_attention_heads=4", "num_key_value_heads=2", "intermediate_size=256", "head_dim=32"
    training = [f"max_steps={steps}", "output_dir=out", "logging_steps=1", "warmup_steps=0"]
    training += ["bf16=false", "tf32=false", "report_to=none", "save_steps=2"]
    own = [f"{mode}_use_torch_compile=false", *(f"{mode}_architecture_config.{s}" for s in shape)]
    if mode == "dflash":
        own += ["dflash_mask_token_id=0", "dflash_num_anchors=8", "dflash_use_flex_attention=false"]
    return [
        *("--config", f"general/speculative_decoding/{recipe}"),
        *(f"training.{setting}" for setting in training),
        *(f"{mode}.{setting}" for setting in own),
    ]


def train_words(trainer, dump, *words, flags=()):
    """A short EAGLE-3 run into out/. `flags` are hsdump's, and `words` the trainer's."""
    own = {
        "speculators": [*SPECULATORS, "--epochs", 1, "--ttt-steps", 1],
        "specforge": [*SPECFORGE, "training.ttt_length=1"],
        "modelopt": [] if "--config" in words else modelopt_words("eagle3", 2),
    }
    script = ["--script", MODELOPT_SCRIPT] if trainer == "modelopt" else []
    return "train", trainer, dump, *script, *flags, "--", *own[trainer], *words


def start_run(dump, trainer, *words, **settings):
    """What `train` hands to an adapter. No trainer starts."""
    from hsdump import TrainConfig
    from hsdump.training.data import TrainingData
    from hsdump.training.run import TrainingRun
    from hsdump.training.trainers import RUNNABLE_TRAINERS

    config = TrainConfig(trainer=trainer, dump=dump, trainer_args=words, **settings)
    data = TrainingData(config)
    return TrainingRun(config, data, RUNNABLE_TRAINERS[trainer].prepare(data, config.trainer_args))


def with_tokenizer(source, folder):
    """A copy of a tiny model. Its weights stay as Transformers saved them."""
    return save_byte_tokenizer(shutil.copytree(source, folder))


def draft_config(folder, model, architecture, **more):
    """The override that gives SpecForge a drafter of the model's sizes."""
    values = json.loads((model / "config.json").read_text())
    values |= {"architectures": [architecture], "num_hidden_layers": 1, "num_target_layers": DEPTH}
    values |= {"layer_types": ["full_attention"]} | more
    (folder / "draft.json").write_text(json.dumps(values))
    return f"model.draft_model_config={folder / 'draft.json'}"


def modelopt_losses(folder):
    history = json.loads((folder / "out" / "trainer_state.json").read_text())["log_history"]
    return [entry["loss"] for entry in history if "loss" in entry]


def specforge_losses(output):
    return [float(loss) for loss in re.findall(r"^step \d+: .*?'loss': ([^,}]+)", output, re.M)]


def speculators_result(folder, epoch=0):
    """Its validation losses, and the bytes of its drafter."""
    checkpoint = folder / "out" / str(epoch)
    metrics = json.loads((checkpoint / "val_metrics.json").read_text())
    return metrics, (checkpoint / "model.safetensors").read_bytes()
