"""A dump as each trainer sees it: its parser reads the saved flags, and its loader the files."""

import argparse
import functools
import json
import re
from dataclasses import dataclass
from pathlib import Path

import torch

from support.trainer_dumps import saved_flags


@dataclass
class Seen:
    input_ids: torch.Tensor
    loss_mask: torch.Tensor
    states: dict  # [T, H] by what the trainer takes it for: a layer, "pre" or "post"


def _by_layer(aux, layers):
    return dict(zip(layers, aux.chunk(len(layers), -1), strict=True)) if layers else {}


def modelopt_recipe(root, *more):
    from modelopt.recipe import load_recipe

    name = re.search(r"recipe (\w+\.yaml)", (root / "README.md").read_text())[1]
    return load_recipe(f"general/speculative_decoding/{name}", [*saved_flags(root), *more])


def modelopt_dataset(recipe):
    from modelopt.torch.speculative.eagle.utils import OfflineSupervisedDataset

    files = sorted(map(str, Path(recipe.data.offline_data_path).rglob("*.pt")))
    return OfflineSupervisedDataset(files, answer_only_loss=recipe.training.answer_only_loss)


def through_modelopt(root):
    recipe = modelopt_recipe(root)
    if hasattr(recipe, "eagle"):
        ids = recipe.eagle.eagle_architecture_config.get("eagle_aux_hidden_state_layer_ids", [])
    else:
        ids = recipe.dflash.dflash_architecture_config["target_layer_ids"]
    for item in modelopt_dataset(recipe):
        states = _by_layer(item["aux_hidden_states"], [block + 1 for block in ids])
        states["pre" if item["base_hidden_prenorm"] else "post"] = item["base_model_hidden_states"]
        yield Seen(item["input_ids"], item["loss_mask"], states)


def through_speculators(root):
    from hs_connectors import HiddenStatesBackend
    from speculators.train.config import TrainConfig
    from speculators.train.data import ArrowDataset

    args = argparse.Namespace(**TrainConfig.resolve(saved_flags(root)).flatten())
    assert args.on_missing == "raise"
    backend = HiddenStatesBackend.registry[args.hidden_states_backend]
    transfer = backend.from_train_args(args, args.data_path)
    dataset = ArrowDataset(args.total_seq_len, args.data_path, transfer, on_missing="raise")
    assert len(list(root.glob("hidden_states/*"))) == len(dataset)
    for row, length in enumerate(dataset.approx_lengths):
        item = dataset[row]  # no dict if the file's tokens differ from its row's
        assert len(item["input_ids"]) == length
        states = _by_layer(item["hidden_states"], args.target_layer_ids)
        states["pre"] = item["verifier_last_hidden_states"]
        yield Seen(item["input_ids"], item["loss_mask"], states)


def specforge_config(root, *more):
    from specforge.config.schema import Config, apply_overrides

    base = Config(model={"target_model_path": "unset"}, data={"hidden_states_path": "unset"})
    return apply_overrides(base, [*saved_flags(root), *more])


def through_specforge(root, *overrides):
    from specforge.algorithms.builtin import builtin_algorithm_registry
    from specforge.runtime.data_plane.feature_dataloader import FeatureDataLoader
    from specforge.runtime.data_plane.feature_store import LocalFeatureStore

    config = specforge_config(root, *overrides)
    strategy, limit = config.training.strategy, config.data.max_length
    providers = builtin_algorithm_registry().resolve(strategy).providers
    note = re.search(
        r"draft config must have (\w+)\.(\w+) = (\[.*\])", (root / "README.md").read_text()
    )
    draft_config = {note[1]: {note[2]: json.loads(note[3])}}
    layers = [i + 1 for i in providers.model.resolve_capture_layers(config, draft_config, None)]
    offline = providers.offline_for("text")
    path = config.data.hidden_states_path
    for batch in FeatureDataLoader(
        LocalFeatureStore(),
        refs=list(offline.build_reader(path, run_id="test", ttt_length=1, max_len=limit)),
        collate_fn=offline.build_collator(),
        per_sample_transform=offline.build_normalizer(limit),
        strategy=strategy,
    ):
        tensors = {name: tensor[0] for name, tensor in batch.tensors.items()}
        aux = tensors["hidden_state" if strategy == "eagle3" else "hidden_states"]
        last = [tensors[key] for key in ("target", "target_last_hidden_states") if key in tensors]
        states = _by_layer(aux, layers) | ({"post": last[0]} if last else {})
        yield Seen(tensors["input_ids"], tensors["loss_mask"], states)


def as_eagle_reads(root):
    """EAGLE is no package. Its trainer loads every file under --tmpdir, with these keys."""
    flag, folder = saved_flags(root)
    assert flag == "--tmpdir"
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        data = torch.load(path)
        yield Seen(data["input_ids"], data["loss_mask"], {"post": data["hidden_state"]})


LOADERS = {
    "modelopt": through_modelopt,
    "speculators": through_speculators,
    "specforge": through_specforge,
    "specforge-dflash": through_specforge,
    "eagle": as_eagle_reads,
}


@functools.cache
def _float32_model(name):
    from transformers import AutoModel

    return AutoModel.from_pretrained(name, dtype=torch.float32)


@functools.cache
@torch.no_grad()
def true_states(model, ids):
    decoder, before = _float32_model(model), []
    with decoder.norm.register_forward_pre_hook(lambda _, inputs: before.append(inputs[0][0])):
        output = decoder(torch.tensor([ids]), output_hidden_states=True)
    layers = {layer: states[0] for layer, states in enumerate(output.hidden_states[:-1])}
    return layers | {"pre": before[0], "post": output.last_hidden_state[0]}


def check_seen(seen, rows, model, slots, tolerance=1e-4):
    """The trainer sees each row once, with its mask, and takes every state for what it is."""
    seen = list(seen)
    masks = {tuple(row["input_ids"]): row["loss_mask"] for row in rows}
    assert sorted(tuple(sample.input_ids.tolist()) for sample in seen) == sorted(masks)
    for sample in seen:
        ids = tuple(sample.input_ids.tolist())
        assert sample.input_ids.dtype == sample.loss_mask.dtype == torch.int64
        assert sample.loss_mask.tolist()[:-1] == masks[ids][:-1]  # SpecForge clears the last
        assert list(sample.states) == slots
        for slot, states in sample.states.items():
            truth = true_states(model, ids)[slot]
            assert states.shape == truth.shape
            error = (states.float() - truth).norm(dim=-1) / truth.norm(dim=-1)
            assert error.mean() < tolerance, slot
