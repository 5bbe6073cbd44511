"""`--layers`: which layers a preset or a list of ids means."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from hsdump.common.errors import UsageError

DFLASH_LAYERS = 5


def _join_ids(value: Any) -> Any:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value


Layers = Annotated[str, BeforeValidator(_join_ids)]


def spread_layers(count: int, num_layers: int) -> list[int]:
    """Give the `count` layers that DFlash reads: evenly spaced from layer 2 to layer L - 2."""
    if count == 1:
        return [num_layers // 2 + 1]
    return [round(1 + i * (num_layers - 4) / (count - 1)) + 1 for i in range(count)]


def presets(num_layers: int) -> dict[str, list[int]]:
    """Give each preset's layers. In a shallow model they may repeat, or be out of range."""
    return {
        "eagle3": [2, num_layers // 2, num_layers - 3],
        "dflash": spread_layers(DFLASH_LAYERS, num_layers),
        "final": [],
    }


def resolve_layers(spec: str, num_layers: int) -> tuple[int, ...]:
    """Turn --layers into ascending ids. Presets may overlap each other, and the ids."""
    spec, known = spec.strip().lower(), presets(num_layers)
    words = spec.replace(",", " ").split() or [""]
    try:
        groups = [[int(word) for word in words if word not in known]]
    except ValueError:
        raise UsageError(
            f"--layers {spec!r}: expected eagle3, dflash, final, ids such as 2,15,27, or several "
            "of those joined by commas"
        ) from None
    groups += [known[word] for word in words if word in known]
    for layers in groups:
        outside = [layer for layer in layers if not 0 <= layer <= num_layers]
        if outside:
            raise UsageError(
                f"--layers {spec}: layer {outside[0]} is out of range; this model has 0 to "
                f"{num_layers}"
            )
        if len(set(layers)) < len(layers):
            raise UsageError(
                f"--layers {spec} repeats a layer ({layers} of {num_layers}): name distinct ids"
            )
    return tuple(sorted({layer for layers in groups for layer in layers}))
