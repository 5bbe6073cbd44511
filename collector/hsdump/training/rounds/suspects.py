"""The usual suspects: other values of the settings that a server may have wrong, with no error."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from hsdump.common.layers import presets
from hsdump.dataset.teacher.weight_files import WeightFiles
from hsdump.training.rounds import base
from hsdump.training.rounds.base import Variant
from hsdump.training.trainers.launch import VLLM_LAYERS
from hsdump.training.trainers.user_config import read_json

_SETTINGS = "layers", "rope", "norms", "window", "vocabulary"  # the fields of a Variant
_DEFAULT_ROPE_BASES = 10_000.0, 1_000_000.0  # for a config whose own is not found


@dataclass(frozen=True)
class Suspect:
    setting: str  # one of _SETTINGS, or several joined by commas
    description: str  # completes "vLLM serves it with"
    variant: Variant


def usual_suspects(trained: Variant, drafter: str, depth: int) -> list[Suspect]:
    """List what the served folder says differently, and the common mistakes."""
    stated = _stated(trained, drafter)
    variants = [replace(trained, **{name: getattr(stated, name)}) for name in _SETTINGS]
    variants += [replace(trained, **change) for change in _common_mistakes(trained, depth)]
    suspects: list[Suspect] = []
    for variant in [*variants, stated]:
        changed = [name for name in _SETTINGS if getattr(variant, name) != getattr(trained, name)]
        is_new = changed and all(variant != earlier.variant for earlier in suspects)
        if is_new and _fits(variant, trained, depth):
            words = (_describe(name, variant, trained, depth) for name in changed)
            suspects.append(Suspect(",".join(changed), ", and with ".join(words), variant))
    return suspects


def _common_mistakes(trained: Variant, depth: int) -> Iterator[dict[str, Any]]:
    for shift in -1, 1, 0:  # vLLM joins the layers in ascending order, whatever a config says
        yield {"layers": tuple(sorted(layer + shift for layer in trained.layers))}
    yield {"layers": tuple(presets(depth)["eagle3"])}
    own = trained.rope["rope_theta"]
    for theta in own / 100, own * 100, *_DEFAULT_ROPE_BASES:
        yield {"rope": trained.rope | {"rope_theta": theta}}
    if trained.rope.get("rope_type", "default") != "default":
        yield {"rope": {"rope_type": "default", "rope_theta": own}}
    if trained.norms is not None:
        for name in sorted({base.RESIDUAL_NORM, base.OUTPUT_NORM} | trained.norms):
            yield {"norms": trained.norms ^ {name}}
    yield {"window": None}
    yield {"vocabulary": base.vocabulary_of(None, len(trained.vocabulary))}


def _stated(trained: Variant, drafter: str) -> Variant:
    """Read the served folder as vLLM does. What it does not state stays as it was trained."""
    config, weights = read_json(drafter), WeightFiles(drafter)
    decoder = config.get("transformer_layer_config") or config
    layers = config.get("aux_hidden_state_layer_ids") or config.get(VLLM_LAYERS)
    rope = dict(decoder.get("rope_scaling") or decoder.get("rope_parameters") or {})
    rope.setdefault("rope_theta", decoder.get("rope_theta") or trained.rope["rope_theta"])
    rope.setdefault("rope_type", rope.get("type", "default"))
    is_same_rope = all(trained.rope.get(name, value) == value for name, value in rope.items())
    norms = trained.norms
    if norms is not None:
        norms = frozenset(name for name in base.NORMS if config.get(name, name in norms))
    vocabulary = trained.vocabulary
    if "d2t" in weights.names:
        vocabulary = base.vocabulary_of(weights.read("d2t"), 0)
    window = trained.window and decoder.get("sliding_window")
    return Variant(
        tuple(sorted(layers)) if layers else trained.layers,
        trained.rope if is_same_rope else rope,
        vocabulary,
        norms,
        window,
    )


def _fits(variant: Variant, trained: Variant, depth: int) -> bool:
    """Whether the trained weights can run with these settings."""
    needs_weights = {base.INPUT_NORM, base.LAYER_NORMS} - set(trained.norms or ())
    return (
        len(set(variant.layers)) == len(trained.layers)
        and all(0 <= layer <= depth for layer in variant.layers)
        and len(variant.vocabulary) == len(trained.vocabulary)
        and not needs_weights & set(variant.norms or ())
    )


def _describe(setting: str, variant: Variant, trained: Variant, depth: int) -> str:
    if setting == "layers":
        return _describe_layers(variant.layers, trained.layers, depth)
    if setting == "rope":
        return f"the RoPE {_rope_text(variant.rope)}, not {_rope_text(trained.rope)}"
    if setting == "norms":
        served = variant.norms or frozenset()
        names = sorted(served ^ (trained.norms or frozenset()))
        return " and ".join(f"{name} {'on' if name in served else 'off'}" for name in names)
    if setting == "window":
        served_window = f"the sliding window {variant.window}" if variant.window else "no window"
        return f"{served_window}, not {trained.window}"
    is_missing = variant.vocabulary == tuple(range(len(variant.vocabulary)))
    return f"{'no' if is_missing else 'another'} vocabulary map (d2t)"


def _describe_layers(served: tuple[int, ...], trained: tuple[int, ...], depth: int) -> str:
    note = ""
    if {a - b for a, b in zip(served, trained, strict=True)} in ({-1}, {1}):
        note = " (off by one)"
    elif list(served) == presets(depth)["eagle3"]:
        note = " (vLLM's default)"
    return f"the layers {','.join(map(str, served))}{note}, not {','.join(map(str, trained))}"


def _rope_text(rope: dict[str, Any]) -> str:
    kind = rope.get("rope_type", "default")
    scaling = "" if kind == "default" else f" with {kind} scaling by {rope.get('factor')}"
    return f"base {rope['rope_theta']:,.10g}{scaling}"
