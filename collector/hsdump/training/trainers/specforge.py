"""The adapter for SGLang's SpecForge, whose layer ids count blocks from 0."""

import contextlib
import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hsdump.common.commit import commit_if_changed
from hsdump.common.errors import UsageError
from hsdump.common.layers import spread_layers
from hsdump.common.lazy import mock, torch
from hsdump.common.terminal import log
from hsdump.store.dump.names import VIEW
from hsdump.store.dump.settings import DumpSettings
from hsdump.store.formats.torch_files import SpecForge, SpecForgeDflash, TorchFiles
from hsdump.store.states.layout import POST
from hsdump.training.trainers import on_cpu
from hsdump.training.trainers.base import (
    HSDUMP_FOLDER,
    Advice,
    DraftVocabulary,
    Launch,
    RunnableTrainer,
    Sizes,
    block_ids,
    integers,
    layers_from_block_ids,
    torch_bytes,
)
from hsdump.training.trainers.user_config import (
    data_setting_error,
    flatten,
    parse_overrides,
    read_config,
    take_flags,
)

if TYPE_CHECKING:
    from hsdump.training.data import TrainingData

_MODEL, _DATA = "model.target_model_path", "data.hidden_states_path"
_DEPTH, _RANKS = "model.draft_num_hidden_layers", "deployment.trainer.nproc_per_node"
# In a draft config:
_EAGLE_LAYERS = "eagle_config.eagle_aux_hidden_state_layer_ids"
_DFLASH_LAYERS = "dflash_config.target_layer_ids"
_LAST_STATES = {"eagle3": POST, "dspark": POST, "dflash": None, "domino": None}  # by strategy
_READER, _STORE = (f"specforge.runtime.data_plane.{m}" for m in ("offline_reader", "feature_store"))


class SpecForgeTrainer(RunnableTrainer):
    name = distribution = "specforge"
    version = "0.2.0"
    formats = ("specforge", "specforge-dflash")

    def advise(self, root: Path, settings: DumpSettings, sizes: Sizes) -> Advice:
        ids, notes = block_ids(settings.layers, "SpecForge")
        if settings.format == "specforge":
            strategy = "eagle3"
            notes.append(f"Its draft config must have {_EAGLE_LAYERS} = {ids}.")
        else:
            strategy = "dflash"
            notes.append(f"Its draft config must have {_DFLASH_LAYERS} = {ids}.")
            notes.append(f"Leave {_DEPTH} unset: it replaces those ids.")
            others = "domino or dspark" if settings.final_state else "domino"
            notes.append(f"The strategy can also be {others}.")
            if barely_trained := int((sizes.num_trained < 2).sum()):
                notes.append(
                    "Warning: SpecForge stops at a conversation without two consecutive trained "
                    f"tokens, and this dump has at least {barely_trained:,}. Leave such rows out."
                )
        overrides = [
            f"{_MODEL}={settings.model}",
            f"{_DATA}={root}",
            f"data.max_length={settings.max_seq_len}",
            f"training.strategy={strategy}",
        ]
        lead = "Train with `specforge train -c CONFIG` and these overrides:"
        return Advice(lead, [[override] for override in overrides], notes)

    def vocabulary_paths(self, folder: Path, size: int) -> list[Path]:
        return [folder / f"vocab-mapping-{size}.pth"]

    def vocabulary_advice(self, folder: Path, size: int) -> Advice:
        return Advice(
            "Add this to SpecForge's overrides:",
            [[f"model.vocab_mapping_path={path}"] for path in self.vocabulary_paths(folder, size)],
            [f"Its draft config must have draft_vocab_size = {size}."],
        )

    def vocabulary_bytes(self, vocabulary: DraftVocabulary) -> list[bytes]:
        mapping = {"d2t": torch.from_numpy(vocabulary.d2t), "t2d": torch.from_numpy(vocabulary.t2d)}
        return [torch_bytes(mapping)]

    def prepare(self, data: "TrainingData", words: list[str]) -> Launch:
        flags, others = take_flags(words, "--config/-c")
        file, overrides = flags.get("config", os.devnull), parse_overrides(others)
        if _DATA in overrides:
            raise data_setting_error(_DATA)
        given, settings = flatten(read_config(file)) | overrides, data.settings
        strategy = given.get("training.strategy", "eagle3")
        if strategy not in _LAST_STATES:
            raise UsageError(f"offline, SpecForge trains {', '.join(_LAST_STATES)}, not {strategy}")
        layers = _layers(data, given, strategy)
        setting = f"{_layers_key(strategy)} in its draft config, whose ids are one less"
        data.require_states(layers, _LAST_STATES[strategy], setting)
        if strategy == "eagle3" and len(layers) != 3:
            raise UsageError(f"SpecForge's EAGLE-3 reads three layers: name them with {setting}")
        defaults = {_MODEL: settings.model, "data.max_length": settings.max_seq_len}
        if "WORLD_SIZE" in os.environ and "deployment.trainer.nnodes" not in given:
            defaults[_RANKS] = os.environ["WORLD_SIZE"]
        if not on_cpu.has_accelerator():
            defaults |= on_cpu.SPECFORGE_SETTINGS
        data.warn_if_other_model(str((defaults | given)[_MODEL]))
        own = [f"{name}={value}" for name, value in defaults.items() if name not in given]
        # SpecForge's parser needs all overrides next to each other.
        theirs = [word for word in others if "=" in word and not word.startswith("-")]
        first = ["train", "--config", file, *(word for word in others if word not in theirs)]
        return Launch([*first, f"{_DATA}={data.root}", *own, *theirs], layers)

    def run(self, data: "TrainingData", launch: Launch, script: Path) -> int:
        from specforge import cli
        from specforge.runtime.data_plane import feature_store, offline_reader

        layers = launch.layers or ()
        list_files, load_file = offline_reader.list_feature_files, feature_store.load_feature_file
        opened, configs = {}, []

        def load_config(path: str, overrides: list[str]) -> Any:
            config = _load_config(data, path, overrides)
            self._write_draft_files(data, config, layers)
            configs.append(config)
            return configs[0]

        def list_samples(path: str) -> list[str]:
            """Name each sample `PATH#POSITION`. Evaluation data may be a dump or a view too."""
            if not (DumpSettings.exist_in(Path(path)) or Path(path, VIEW).exists()):
                return list(list_files(path))
            strategy, dtype = configs[0].training.strategy, configs[0].model.torch_dtype
            format = SpecForge if strategy == "eagle3" else SpecForgeDflash
            convert = functools.partial(_sample, format, getattr(torch, dtype))
            source = data if path == str(data.root) else data.for_dump(Path(path))
            opened[path] = samples = source.samples(layers, _LAST_STATES[strategy], convert)
            return [f"{path}#{at}" for at in samples.in_export_order(SpecForge.suffix)]

        def load_sample(name: str) -> Any:
            path, _, position = name.rpartition("#")
            return opened[path][int(position)] if path in opened else load_file(name)

        with (
            contextlib.nullcontext() if on_cpu.has_accelerator() else on_cpu.specforge_on_cpu(),
            mock.patch.object(cli, "load_config", load_config),
            mock.patch.multiple(
                _READER, list_feature_files=list_samples, load_feature_file=load_sample
            ),
            mock.patch(f"{_STORE}.load_feature_file", load_sample),
            mock.patch("specforge.launch_plan.run_commands", _refuse_own_workers),
        ):
            return int(cli.main(launch.args))

    def _write_draft_files(
        self, data: "TrainingData", config: Any, layers: tuple[int, ...]
    ) -> None:
        """Write a draft config and any vocabulary, and point `config` to them.

        SpecForge's checkpoints do not record which layers they read, so the draft config must.
        """
        from specforge.application import resolve_run
        from specforge.training.model_loading import resolve_draft_config

        provider = resolve_run(config).algorithm.providers.model.draft_config
        draft, model = resolve_draft_config(config, provider=provider), config.model
        section, name = _layers_key(config.training.strategy).split(".")
        ids = [layer - 1 for layer in layers]
        setattr(draft, section, {**(getattr(draft, section, None) or {}), name: ids})
        folder = Path(config.output_dir, HSDUMP_FOLDER).absolute()
        vocab_size = data.settings.vocab_size
        draft.draft_vocab_size = size = min(draft.draft_vocab_size, vocab_size)
        needs_mapping = config.training.strategy == "eagle3" and size < vocab_size
        if needs_mapping and not model.vocab_mapping_path:
            data.request_vocabulary(self, size, folder)
            data.write_vocabularies()
            model.vocab_mapping_path = str(*self.vocabulary_paths(folder, size))
        path = folder / "draft-config.json"
        commit_if_changed(folder, path, draft.to_json_string().encode())
        model.draft_model_config, model.draft_num_hidden_layers = str(path), None
        log(f"Give `specforge export` this --draft-config, which names the layers: {path}")


def _layers_key(strategy: str) -> str:
    return _EAGLE_LAYERS if strategy == "eagle3" else _DFLASH_LAYERS


def _layers(data: "TrainingData", given: dict[str, Any], strategy: str) -> tuple[int, ...]:
    """Choose the layers from the user's settings, with the same precedence as SpecForge."""
    if strategy != "eagle3" and _DEPTH in given:
        (depth,) = integers(given[_DEPTH], _DEPTH)
        return tuple(spread_layers(depth, data.settings.num_layers))
    key = _layers_key(strategy)
    named = given.get("model.aux_hidden_state_layer_ids") if strategy == "eagle3" else None
    if ids := named or _draft_config(given).get(key):
        return layers_from_block_ids(ids, key)
    return data.default_layers("eagle3" if strategy == "eagle3" else "dflash")


def _draft_config(given: dict[str, Any]) -> dict[str, Any]:
    from transformers import PretrainedConfig

    source = given.get("model.draft_model_config") or given.get("model.draft_checkpoint_path")
    if not source:
        return {}
    source = os.path.expanduser(str(source).removeprefix("file://"))
    if os.path.isfile(source):
        return flatten(read_config(source)) if source.endswith(".json") else {}
    with contextlib.suppress(OSError):  # SpecForge says what is wrong, if it needs this config
        return flatten(PretrainedConfig.get_config_dict(source)[0])
    return {}


def _load_config(data: "TrainingData", path: str, overrides: list[str]) -> Any:
    """Load the config with a model and data filled in: SpecForge validates it before overrides."""
    from specforge.config.schema import Config, apply_overrides, migrate_legacy_config

    values = read_config(path)
    values["model"] = {"target_model_path": data.settings.model} | (values.get("model") or {})
    sources = {"hidden_states_path": str(data.root), "train_data_path": "", "prompts_path": ""}
    values["data"] = (values.get("data") or {}) | sources
    return apply_overrides(Config.model_validate(migrate_legacy_config(values)), overrides)


def _sample(format: type[TorchFiles], dtype: Any, item: dict[str, Any]) -> dict[str, Any]:
    sample = {key: item[key] for key in ("input_ids", "loss_mask")}
    sample[str(format.layers_key)] = item["aux_hidden_states"].flatten(1)[None].to(dtype)
    if "hidden_states" in item:
        head_dtype = torch.bfloat16 if format is SpecForge else dtype  # always bf16 for EAGLE-3
        sample[format.final_key] = item["hidden_states"][None].to(head_dtype)
    return sample


def _refuse_own_workers(_: Any) -> None:
    raise UsageError(
        "the workers that SpecForge starts itself could not read a dump. Use its colocated mode, "
        "and start it with `torchrun --nproc-per-node N -m hsdump train specforge ...`"
    )
