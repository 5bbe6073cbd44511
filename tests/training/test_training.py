"""A few steps of the real trainers, given the flags and the vocabulary that hsdump printed."""

import pytest
import torch

import hsdump
from support.models import tiny_model
from support.trainer_dumps import dump_rows, export_dump, hsdump_cli
from support.trainer_loaders import modelopt_dataset, modelopt_recipe, specforge_config

pytestmark = pytest.mark.slow

SIZE = 128


def export_with_vocab(shards, root, format):
    export_dump(shards, root, format, "--layers", "2,3,6")
    return root, hsdump.vocab(hsdump.VocabConfig(dump=root, size=SIZE))


def target_ids(d2t):
    return (d2t + torch.arange(SIZE)).tolist()


def test_modelopt_trains(shards, rows, tmp_path):
    import modelopt.torch.speculative as mtsp
    from modelopt.torch.speculative.eagle.utils import EagleOfflineDataCollator
    from modelopt.torch.speculative.utils import load_vlm_or_llm

    root, vocabulary = export_with_vocab(shards, tmp_path / "dump", "modelopt")
    small = "num_attention_heads=4", "num_key_value_heads=2", "intermediate_size=256", "head_dim=32"
    small = [f"eagle.eagle_architecture_config.{setting}" for setting in small]
    on_cpu = ["eagle.eagle_use_torch_compile=false", *small]
    recipe = modelopt_recipe(root, *vocabulary.advice.words, *on_cpu)
    torch.manual_seed(0)
    model = load_vlm_or_llm(
        recipe.model.model_name_or_path, use_offline_training=True, dtype=torch.float32
    )
    mtsp.convert(model, [("eagle", recipe.eagle.model_dump())])
    mtsp.plugins.HFEagleModel.load_draft_vocab_cache(model, recipe.data.draft_vocab_cache)
    assert model.eagle_config.eagle_aux_hidden_state_layer_ids == [1, 2, 5]
    assert target_ids(model.eagle_module.d2t) == vocabulary.token_ids.tolist()
    dataset = modelopt_dataset(recipe)
    assert len(dataset) == len(rows)  # the vocabulary's file is not taken for a sample
    batch = EagleOfflineDataCollator(train_len=128)([dataset[0], dataset[1]])
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    losses = []
    for _ in range(6):
        optimizer.zero_grad()
        losses.append(model.train()(**batch).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]


def test_speculators_trains_with_the_vocabulary(rows, tmp_path, monkeypatch):
    from safetensors.torch import load_file

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("speculators.train.cli.setup_root_logger", lambda: None)  # it is global
    root = dump_rows(tmp_path / "dump", rows)
    flags = ["--draft-vocab-size", SIZE, "--total-seq-len", 128, "--mask-token-id", 0]
    flags += ["--ttt-steps", 1, "--epochs", 3, "--save-path", "drafter"]
    assert hsdump_cli("train", "speculators", root, "--", *flags) == 0
    vocabulary = hsdump.vocab(hsdump.VocabConfig(dump=root, size=SIZE, format="speculators"))
    first, last = (tmp_path / "drafter" / epoch for epoch in ("0", "2"))
    before, after = (load_file(folder / "model.safetensors") for folder in (first, last))
    assert target_ids(after["d2t"]) == vocabulary.token_ids.tolist()
    assert after["fc.weight"].isfinite().all()
    assert not torch.equal(before["fc.weight"], after["fc.weight"])


def test_specforge_loads_the_vocabulary_into_its_drafter(shards, tmp_path):
    from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3
    from transformers import AutoConfig

    root, vocabulary = export_with_vocab(shards, tmp_path / "dump", "specforge")
    config = AutoConfig.from_pretrained(tiny_model(dtype="float32"), num_hidden_layers=1)
    config.draft_vocab_size = SIZE
    drafter = LlamaForCausalLMEagle3(config)
    path = specforge_config(root, *vocabulary.advice.words).model.vocab_mapping_path
    drafter.load_vocab_mapping(path)
    assert target_ids(drafter.d2t) == vocabulary.token_ids.tolist()
    assert drafter.t2d.nonzero().flatten().tolist() == vocabulary.token_ids.tolist()
