"""A stand-in for ModelOpt's training script, which is in its repository and not in its package.

It has the names that hsdump hooks into, around ModelOpt's real recipes, drafters, dataset and
collator. Set MODELOPT_SCRIPT to test with the real script.
"""

import argparse
import dataclasses
from pathlib import Path

import modelopt.torch.opt as mto
import modelopt.torch.speculative as mtsp
import torch
import transformers
from modelopt.recipe import load_recipe
from modelopt.torch.speculative.eagle import utils
from modelopt.torch.speculative.utils import load_vlm_or_llm, patch_transformers5_params_loading

HfTrainingArguments = dataclasses.make_dataclass(
    "HfTrainingArguments",
    [("training_seq_len", int, 0), ("answer_only_loss", bool, False)],
    bases=(transformers.TrainingArguments,),
)
_FIELDS = {field.name for field in dataclasses.fields(HfTrainingArguments)}


def make_speculative_data_module(tokenizer, data_args, train_len, answer_only_loss):
    files = list(Path(data_args.offline_data_path).rglob("*.pt"))
    return {
        "train_dataset": utils.OfflineSupervisedDataset(files, answer_only_loss),
        "data_collator": utils.EagleOfflineDataCollator(train_len),
    }


class EagleTrainerWithAccLog(transformers.Trainer):
    def compute_loss(self, model, inputs, num_items_in_batch=None):  # as there, only for training
        return model(**inputs).loss


def train():
    parser = argparse.ArgumentParser()
    parser.add_argument("--config")
    args, overrides = parser.parse_known_args()
    recipe = load_recipe(args.config, overrides)
    settings = recipe.training.model_dump()
    saved = sorted(Path(settings["output_dir"]).glob("checkpoint-*"))
    torch.manual_seed(0)
    mto.enable_huggingface_checkpointing()
    if saved:
        with patch_transformers5_params_loading():
            model = load_vlm_or_llm(str(saved[-1]), dtype="auto")
    else:
        name = recipe.model.model_name_or_path
        model = load_vlm_or_llm(name, use_offline_training=True, dtype="auto")
        mode = "eagle" if hasattr(recipe, "eagle") else "dflash"
        mtsp.convert(model, [(mode, getattr(recipe, mode).model_dump())])
        if mode == "eagle":
            mtsp.plugins.HFEagleModel.load_draft_vocab_cache(model, recipe.data.draft_vocab_cache)
    data = make_speculative_data_module(
        None,
        recipe.data,
        train_len=settings["training_seq_len"],
        answer_only_loss=settings["answer_only_loss"],
    )
    arguments = HfTrainingArguments(**{k: v for k, v in settings.items() if k in _FIELDS})
    trainer = EagleTrainerWithAccLog(model=model, args=arguments, **data)
    trainer.train(resume_from_checkpoint=str(saved[-1]) if saved else None)
    trainer.save_state()
