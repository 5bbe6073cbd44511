"""The adapter for vLLM's speculators, which numbers layers as hsdump does."""

import io
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hsdump.common.commit import list_folder
from hsdump.common.errors import UsageError
from hsdump.common.layers import presets
from hsdump.common.lazy import torch
from hsdump.common.options import flag
from hsdump.dataset.teacher.weight_files import WEIGHTS_FILE, reading
from hsdump.store.dump.settings import DumpSettings
from hsdump.store.formats.speculators_rows import RowNumbers
from hsdump.store.states.conversation import Conversation
from hsdump.training.record import HSDUMP_FOLDER, RunRecord
from hsdump.training.trainers import on_cpu
from hsdump.training.trainers.base import (
    Advice,
    DraftVocabulary,
    RunnableTrainer,
    Sizes,
    integer,
    integers,
    layers_from_block_ids,
    torch_bytes,
)
from hsdump.training.trainers.launch import (
    BATCH_LENGTH,
    VLLM_LAYERS,
    Launch,
    RowRule,
    SavedDrafter,
    Servable,
    saved_token_ids,
    unservable_markov_head,
)
from hsdump.training.trainers.user_config import (
    data_setting_error,
    flatten,
    is_on,
    number,
    read_config,
    read_json,
    take_flags,
)

if TYPE_CHECKING:
    from hsdump.training.data import TrainingData
    from hsdump.training.run import TrainingRun

INTERRUPTED = "interrupted"  # the checkpoint that speculators saves on a signal
_EAGLE_FAMILY = "eagle3", "peagle"
_LAYERS = "--target-layer-ids"
_ATTENTION_BLOCK = 128  # a batch's length must be a multiple of flex attention's block
_DEFAULT_EPOCHS, _DEFAULT_OUTPUT = 20, "output/checkpoints"
_SETTINGS_READ = (  # the trainer's settings that `prepare` looks at
    *("config", "data_path", "verifier_name_or_path", "total_seq_len", "speculator_type"),
    *("from_pretrained", "draft_vocab_size", "d2t_path", "token_freq_path", "save_path"),
    *("epochs", "max_steps", "train_data_ratio", "markov_head_type"),
    *on_cpu.SPECULATORS_SETTINGS,
)
_SWITCHES_READ = (
    *("--dry-run", "--dump-config", "--help/-h", "--no-resume-from-checkpoint"),
    *("--trust-remote-code", "--sample-from-anchor"),
)


class SpeculatorsTrainer(RunnableTrainer):
    name = distribution = "speculators"
    version = "0.9.0"
    formats = ("speculators",)
    keeps_vocabulary_in_dump = True

    def advise(self, root: Path, settings: DumpSettings, sizes: Sizes) -> Advice:
        layers = [_LAYERS, *map(str, settings.layers)]
        longest = int(sizes.num_tokens.max(initial=BATCH_LENGTH))  # by itself it cuts no windows
        flags = [
            ["--verifier-name-or-path", settings.model],
            ["--data-path", str(root)],
            layers if settings.layers else ["--speculator-type", "mtp"],
            ["--total-seq-len", str(_in_blocks(longest))],
            ["--on-missing", "raise"],  # by default it asks a server for missing files
        ]
        rows = RowNumbers(root)
        rows.refresh()
        if rows.num_held_out:  # speculators rounds down, and the half keeps that exact
            ratio = (rows.num_rows - rows.num_held_out + 0.5) / rows.num_rows
            flags.append(["--train-data-ratio", f"{ratio:.10g}"])
        if not settings.spec.codec.is_plain:  # without it the scales are ignored
            flags.append(["--hidden-states-backend", settings.dtype])
        return Advice("Train with `python -m speculators.train` and these flags:", flags)

    def vocabulary_paths(self, folder: Path, size: int) -> list[Path]:
        return [folder / f"d2t-{size}.npy", folder / f"t2d-{size}.npy"]

    def vocabulary_advice(self, folder: Path, size: int) -> Advice:
        d2t, t2d = map(str, self.vocabulary_paths(folder, size))
        flags = [["--draft-vocab-size", str(size)], ["--d2t-path", d2t], ["--t2d-path", t2d]]
        return Advice("Add these to speculators' flags:", flags)

    def vocabulary_bytes(self, vocabulary: DraftVocabulary) -> list[bytes]:
        return [_numpy_bytes(vocabulary.d2t), _numpy_bytes(vocabulary.t2d)]

    def vocabulary_files(
        self, vocabulary: DraftVocabulary, folder: Path, *, in_own_dump: bool
    ) -> tuple[dict[Path, bytes], Advice]:
        files, advice = super().vocabulary_files(vocabulary, folder, in_own_dump=in_own_dump)
        # The frequencies let speculators build other sizes. In another format's folder,
        # ModelOpt would take the .pt file for a sample.
        if in_own_dump:
            seen = np.flatnonzero(vocabulary.counts)
            frequencies = dict(zip(seen.tolist(), vocabulary.counts[seen].tolist(), strict=True))
            files[folder / "token_freq.pt"] = torch_bytes(frequencies)
        return files, advice

    def prepare(self, data: "TrainingData", words: list[str]) -> Launch:
        flags, _ = take_flags(
            words, *map(flag, _SETTINGS_READ), lists=[_LAYERS], switches=_SWITCHES_READ
        )
        if "data_path" in flags:
            raise data_setting_error("--data-path")
        in_file = flatten(read_config(flags.get("config")))
        given = {name.rpartition(".")[2]: value for name, value in in_file.items()} | flags
        output = Path(given.get("save_path", _DEFAULT_OUTPUT)).absolute()
        start = _find_start(data, given, output)
        algorithm = start.algorithm if start else given.get("speculator_type", "eagle3")
        layers = _choose_layers(data, given, algorithm, start)
        defaults: dict[str, Any] = {"verifier_name_or_path": data.settings.model}
        defaults["total_seq_len"] = BATCH_LENGTH
        defaults |= {"speculator_type": algorithm} if start else {}
        if not on_cpu.has_accelerator():
            defaults |= on_cpu.SPECULATORS_SETTINGS
            # There attention is dense, so a batch's cost grows with the square of its length.
            defaults["total_seq_len"] = min(_in_blocks(data.longest()), BATCH_LENGTH)
        if algorithm == "mtp":
            defaults.pop("draft_attn_impl", None)
        own = [_LAYERS, *map(str, layers)] if layers and "target_layer_ids" not in given else []
        own += ["--data-path", str(data.root)]
        for name, value in defaults.items():
            own += [] if name in given else [flag(name), str(value)]
        own += self._vocabulary_flags(data, given, start, output / HSDUMP_FOLDER)
        ratio = given.get("train_data_ratio")
        idles = any(is_on(given.get(name)) for name in ("dry_run", "dump_config", "help"))
        has_images = algorithm == "mtp" and data.has_images()
        return Launch(
            args=[*own, *words],
            algorithm=algorithm,
            layers=layers,
            output=output,
            model=given.get("verifier_name_or_path"),
            trust_remote_code=is_on(given.get("trust_remote_code")),
            max_length=integer((defaults | given)["total_seq_len"], "--total-seq-len"),
            length_setting="--total-seq-len",
            start=start,
            how_to_go_on="fine-tune it with --from-pretrained and another --save-path"
            + (", or raise --epochs" if start and start.takes_new_rows else ""),
            takes_steps=not idles,
            holdout=None if ratio is None else round(1 - number(ratio, "--train-data-ratio"), 9),
            row_rule=_TEXT_ONLY if has_images else None,
            unservable=_unservable(algorithm, given),
        )

    def _vocabulary_flags(
        self, data: "TrainingData", given: dict[str, Any], start: SavedDrafter | None, folder: Path
    ) -> list[str]:
        size = given.get("draft_vocab_size")
        size = None if size is None else integer(size, "--draft-vocab-size")
        if start and _has_weights(start.path):
            d2t = None
            if "d2t_path" in given:
                with reading(given["d2t_path"]):
                    d2t = np.load(given["d2t_path"])
            start.keep_vocabulary(data.settings.vocab_size, size, d2t)
            if start.token_ids is None or d2t is not None:
                return []
            return data.request_vocabulary(self, len(start.token_ids), folder, start.token_ids)
        if start and size is None:  # a config without weights, which names only the size
            size = read_json(start.path).get("draft_vocab_size")
        if size is None or given.keys() & {"d2t_path", "token_freq_path"}:
            return []
        return data.request_vocabulary(self, size, folder)

    def run(self, run: "TrainingRun") -> None:
        from hsdump.training.trainers.speculators_run import run_speculators

        run_speculators(run)

    def best_checkpoint(self, output: Path) -> Path | None:
        last = _last_epoch(output)
        candidates = output / "checkpoint_best", output / str(last), output / INTERRUPTED
        return next((c.resolve() for c in candidates if (c / WEIGHTS_FILE).exists()), None)

    def export(self, checkpoint: Path, record: RunRecord, teacher: Path) -> Servable:
        from safetensors.torch import load_file

        config = read_json(str(checkpoint))
        count = config["speculators_config"]["proposal_methods"][0]["speculative_tokens"]
        if record.algorithm == "mtp":
            from hsdump.training.trainers.speculators_run import native_mtp_weights

            weights = native_mtp_weights(checkpoint, teacher)
            return Servable(read_json(str(teacher)), weights, "mtp", count)
        config.pop("auto_map", None)  # it names a copy of speculators' code, which nothing needs
        if record.algorithm in _EAGLE_FAMILY:  # else vLLM builds the drafter for three layers
            config["transformer_layer_config"]["num_aux_hidden_states"] = len(record.layers)
        with reading(str(checkpoint)):
            weights = load_file(checkpoint / WEIGHTS_FILE)
        if record.algorithm == "peagle":
            return Servable(config, weights, "eagle3", count, {"parallel_drafting": True})
        method = "dflash" if record.algorithm == "dflash2" else record.algorithm
        return Servable(config, weights, method, count)


def to_sample(item: dict[str, Any]) -> dict[str, Any]:
    length = len(item["input_ids"])
    last = item["hidden_states" if "hidden_states" in item else "pre_norm_states"]
    return {
        "hidden_states": item["aux_hidden_states"].flatten(1),
        "input_ids": item["input_ids"],
        "verifier_last_hidden_states": last,
        "loss_mask": item["loss_mask"],
        "lengths": torch.tensor([length]),
        "position_ids": item["position_ids"],
    }


def _in_blocks(length: int) -> int:
    return length + -length % _ATTENTION_BLOCK


def _has_no_image(conversation: Conversation) -> bool:
    return not conversation.images


_TEXT_ONLY = RowRule(
    _has_no_image, "vLLM gives MTP an image's embeddings, and speculators only its placeholder's"
)


def _choose_layers(
    data: "TrainingData", given: dict[str, Any], algorithm: str, start: SavedDrafter | None
) -> tuple[int, ...]:
    named = integers(given["target_layer_ids"], _LAYERS) if "target_layer_ids" in given else None
    remedy = f"Name those with {_LAYERS}"
    if algorithm == "mtp":
        layers: tuple[int, ...] = ()
    elif start:
        start.keep("the layers", start.layers, named)
        layers, remedy = start.layers, f"Those are the layers of {start.path}: train a new drafter"
    else:
        # speculators itself defaults to EAGLE-3's layers, even for the DFlash family.
        names = ["eagle3"] if algorithm in _EAGLE_FAMILY else ["dflash", "eagle3"]
        layers = named or data.default_layers(*names)
    data.require_states(layers, True, remedy)
    return layers


def _find_start(data: "TrainingData", given: dict[str, Any], output: Path) -> SavedDrafter | None:
    """A checkpoint in the output folder comes before --from-pretrained, as in speculators."""
    pretrained = _saved(data, str(given["from_pretrained"])) if "from_pretrained" in given else None
    start, epoch = pretrained, _last_epoch(output)
    if epoch is not None and not is_on(given.get("no_resume_from_checkpoint")):
        path = str(output / str(epoch))
        state = read_json(path, "training_state.json")
        is_between_epochs = not state.get("local_step")
        epochs = integer(given.get("epochs", _DEFAULT_EPOCHS), "--epochs")
        is_finished = epoch + is_between_epochs >= epochs
        if "max_steps" in given:
            is_finished |= state.get("global_step", 0) >= integer(given["max_steps"], "--max-steps")
        start = replace(
            _saved(data, path),
            resumes=True,
            is_finished=is_finished,
            takes_new_rows=is_between_epochs,
        )
        start.keep("the layers", start.layers, pretrained and pretrained.layers)
    if start:
        start.keep("the algorithm", start.algorithm, given.get("speculator_type"))
    return start


def _saved(data: "TrainingData", path: str) -> SavedDrafter:
    config, settings = read_json(path), data.settings
    algorithm = config.get("speculators_model_type")
    layers = config.get(VLLM_LAYERS) or config.get("aux_hidden_state_layer_ids")
    if not algorithm and "dflash_config" in config:  # another trainer's, which speculators converts
        algorithm = "dflash"
        layers = layers_from_block_ids(config["dflash_config"].get("target_layer_ids", []), path)
    if not algorithm:
        raise UsageError(f"{path} has no config.json of a drafter that speculators loads")
    decoder = config.get("transformer_layer_config", config)
    for name, size in ("hidden_size", settings.hidden_size), ("vocab_size", settings.vocab_size):
        if decoder.get(name, size) != size:
            raise UsageError(
                f"{path} is a drafter for another model: its {name} is {decoder[name]}, and the "
                f"dump's is {size}"
            )
    layers = () if algorithm == "mtp" else layers or presets(settings.num_layers)["eagle3"]
    token_ids = saved_token_ids(path) if _has_weights(path) else None
    return SavedDrafter(path, algorithm, tuple(layers), token_ids)


def _has_weights(path: str) -> bool:
    """A local folder may hold only a config, from which speculators builds a new drafter."""
    names = list_folder(Path(path))
    return not names or any(name.endswith((".safetensors", ".bin")) for name in names)


def _last_epoch(output: Path) -> int | None:
    return max((int(name) for name in list_folder(output) if name.isdecimal()), default=None)


def _unservable(algorithm: str, given: dict[str, Any]) -> str | None:
    if algorithm == "xpress":
        return "it has no XPress"
    if algorithm.startswith("dflash") and is_on(given.get("sample_from_anchor")):
        return "its DFlash cannot sample from the anchor"
    return unservable_markov_head(given.get("markov_head_type")) if algorithm == "dspark" else None


def _numpy_bytes(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()
