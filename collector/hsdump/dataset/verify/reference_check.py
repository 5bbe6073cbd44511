"""`--reference`: recompute a sample of the conversations and compare every stored state.

The tolerance allows for the model's own 16-bit arithmetic. In a deep model, or one with experts,
that takes the states further from those in float32 than any fixed threshold allows.
"""

import gc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from tqdm import tqdm

from hsdump.common.errors import DamagedError, UsageError
from hsdump.common.layers import DFLASH_LAYERS, resolve_layers
from hsdump.common.model_facts import read_model_facts
from hsdump.common.options import ModelOptions
from hsdump.dataset.dump_source import DumpSource
from hsdump.dataset.folder_source import FolderSource
from hsdump.dataset.verify.diagnosis import MAX_ROUNDING, Slot, Thresholds, diagnose
from hsdump.dataset.verify.options import VerifyOptions
from hsdump.dataset.verify.reference_model import ReferenceModel
from hsdump.dataset.verify.result import VerifyResult
from hsdump.dataset.verify.scores import Score, pool, score
from hsdump.prepare.images.planned import PlannedImages
from hsdump.prepare.images.processor import ImageProcessor
from hsdump.prepare.rows.conversation import RowError
from hsdump.store.codecs import CODECS
from hsdump.store.dump.settings import ExportRecord
from hsdump.store.states.layout import POST, PRE
from hsdump.store.states.stored import Stored

Source = DumpSource | FolderSource
_PRESETS = {0: "final", DFLASH_LAYERS: "dflash"}  # by the number of layers that a folder has
_DERIVED = Slot(POST, POST, "the last state under the dump's copy of the final norm")


@dataclass(frozen=True)
class Recomputed:
    input_ids: torch.Tensor
    position_ids: np.ndarray | None
    image_inputs: dict[str, torch.Tensor]
    states: dict[str, torch.Tensor]  # by slot, as computed in float32


def rounding_cosines(
    source: Source, options: VerifyOptions, sample: Sequence[Recomputed]
) -> dict[str, float]:
    """Measure each slot's mean cosine between the model in 16 bits and in float32.

    The stored states play no part, so a wrong dump cannot widen its own tolerance.
    """
    model = options.part(ModelOptions)
    dtype = "fp16" if read_model_facts(model).dtype == "fp16" else "bf16"
    rounding_model = _model_of(source, options.model_copy(update={"reference_dtype": dtype}))
    scores: dict[str, list[Score]] = {}
    for exact in tqdm(sample, "Measuring rounding", disable=None, leave=False):
        rounded = rounding_model.states(exact.input_ids, exact.position_ids, **exact.image_inputs)
        for slot, states in exact.states.items():
            scores.setdefault(slot, []).append(score(rounded[slot], slot, {slot: states}))
    return {slot: pool(every).fits[slot].cosine for slot, every in scores.items()}


def _model_of(source: Source, options: VerifyOptions) -> ReferenceModel:
    limit = source.settings.max_seq_len if isinstance(source, DumpSource) else None
    return ReferenceModel(options, limit)


class ReferenceImages:
    def __init__(self, source: DumpSource | FolderSource, model: ModelOptions) -> None:
        self._source, self._model = source, model
        self._processor: ImageProcessor | None = None

    def model_inputs(self, position: int) -> dict[str, torch.Tensor]:
        """Make an item's image inputs, if any. Raise RowError if an image is gone."""
        if isinstance(self._source, FolderSource):
            return {}
        plan, conversation = self._source.planned(position)
        if not conversation.images or not plan.images:
            return {}
        self._processor = self._processor or ImageProcessor(self._model, plan.images.kwargs)
        return self._processor.model_inputs(conversation, PlannedImages(plan, conversation.images))


@dataclass
class _Compared:
    scores: dict[Slot, dict[str, Score]] = field(default_factory=dict)  # then by conversation
    sample: list[Recomputed] = field(default_factory=list)
    dtypes: set[str] = field(default_factory=set)


def check_reference(source: Source, options: VerifyOptions, result: VerifyResult) -> None:
    if not len(source):
        result.faults.append(f"{source.root} holds no conversation to compare with the model")
        return
    origin = ExportRecord.load(source.root) if isinstance(source, DumpSource) else None
    compared = _compare(source, options, result)
    dtypes = compared.dtypes.union(origin.earlier_dtypes if origin else [])
    loss = sum(CODECS[name].cosine_loss for name in dtypes if name in CODECS)
    scores, thresholds = compared.scores, Thresholds.choose(options, loss)
    faults = {slot: diagnose(slot, by_place, thresholds) for slot, by_place in scores.items()}
    widest = thresholds.allowing(MAX_ROUNDING, loss)
    doubtful = [
        slot for slot in scores if faults[slot] and not diagnose(slot, scores[slot], widest)
    ]
    thresholds_given = options.min_cosine or options.min_conversation_cosine
    if doubtful and options.reference_dtype == "fp32" and not thresholds_given:
        gc.collect()  # frees the float32 model, whose hooks form a reference cycle
        cosines = rounding_cosines(source, options, compared.sample)
        result.rounding_cosines = {slot.name: cosines[slot.expected] for slot in scores}
        for slot in doubtful:
            calibrated = thresholds.allowing(1 - cosines[slot.expected], loss)
            faults[slot] = diagnose(slot, scores[slot], calibrated)
    if any(found for slot, found in faults.items() if slot.name == PRE):
        faults.pop(_DERIVED, None)  # it is computed from PRE, so it would repeat that fault
    for slot, by_place in scores.items():
        every = list(by_place.values())
        result.cosines[slot.name] = pool(every).fits[slot.expected].cosine
        result.worst_cosines[slot.name] = min(one.fits[slot.expected].cosine for one in every)
        result.faults += faults.get(slot, [])


def _compare(source: Source, options: VerifyOptions, result: VerifyResult) -> _Compared:
    model, compared = _model_of(source, options), _Compared()
    images = ReferenceImages(source, options.part(ModelOptions))
    positions = sample_positions(source, options.sample)
    for position in tqdm(positions, "Recomputing", disable=None, leave=False):
        try:
            stored, image_inputs = source.read(position), images.model_inputs(position)
        except DamagedError as error:
            result.faults.append(str(error))
            continue
        except RowError as error:
            result.faults.append(
                f"{source.describe(position)} cannot be recomputed: {error.detail}"
            )
            continue
        layers = _layers(source, stored, model, options)
        if mismatch := _mismatch(stored, layers, model):
            result.faults.append(f"{stored.path} {mismatch}: is {options.model} the right model?")
            break
        tokens = stored.input_ids, stored.position_ids
        candidates, exact = model.states(*tokens, **image_inputs), {}
        for slot, states in _slots(stored, layers, model.num_layers):
            by_place = compared.scores.setdefault(slot, {})
            found = score(states, slot.expected, candidates, stored.position_ids)
            by_place[f"{stored.id!r} ({stored.path})"] = found
            # Kept in bf16, which halves the memory and moves a cosine by only a millionth.
            exact[slot.expected] = candidates[slot.expected].to("cpu", torch.bfloat16)
        compared.sample.append(Recomputed(*tokens, image_inputs, exact))
        compared.dtypes.add(stored.dtype)
        result.num_compared += 1
    return compared


def sample_positions(source: Source, size: int) -> list[int]:
    """Choose evenly spaced items, and the longest, whose prefill is likeliest chunked."""
    size = min(size, len(source))
    positions = [(2 * i + 1) * len(source) // (2 * size) for i in range(size)]
    if isinstance(source, DumpSource):
        longest = int(source.num_tokens.argmax())
        if longest not in positions:
            positions[longest * size // len(source)] = longest
    return positions


def _layers(
    source: Source, stored: Stored, model: ReferenceModel, options: VerifyOptions
) -> tuple[int, ...]:
    if source.layers is not None:
        return source.layers
    count = stored.aux.shape[1]
    layers = resolve_layers(options.layers or _PRESETS.get(count, "eagle3"), model.num_layers)
    if len(layers) != count and stored.aux.shape[2] == model.hidden_size:
        raise UsageError(f"{stored.path} holds {count} layers: name as many with --layers")
    return layers


def _mismatch(stored: Stored, layers: tuple[int, ...], model: ReferenceModel) -> str | None:
    width, deepest = stored.aux.shape[2], max(layers, default=0)
    if width != model.hidden_size:
        return f"has states of width {width}, and the model of {model.hidden_size}"
    if deepest > model.num_layers:
        return f"has layer {deepest}, and the model only {model.num_layers} blocks"
    if not 0 <= stored.input_ids.min() <= stored.input_ids.max() < model.vocab_size:
        return f"has token ids outside the model's vocabulary of {model.vocab_size}"
    return None


def _slots(
    stored: Stored, layers: tuple[int, ...], num_layers: int
) -> Iterator[tuple[Slot, torch.Tensor]]:
    for at, layer in enumerate(layers):
        expected = PRE if layer == num_layers else str(layer)
        yield Slot(str(layer), expected, f"slot {at}"), stored.aux[:, at]
    if stored.pre is not None:
        yield Slot(PRE, PRE, "the last state"), stored.pre
    post = stored.after_norm()
    if post is not None:
        yield _DERIVED if stored.post is None else Slot(POST, POST, "the last state"), post
