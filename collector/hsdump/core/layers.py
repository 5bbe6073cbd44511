"""`--layers`: which layers a preset or a list of ids means."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from hsdump.core.errors import UsageError

DFLASH_LAYERS = 5


def _join_ids(value: Any) -> Any:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value


Layers = Annotated[str, BeforeValidator(_join_ids)]


def resolve_layers(spec: str, num_layers: int) -> tuple[int, ...]:
    """Turn --layers into ascending ids."""
    spec = spec.strip().lower()
    if spec == "final":
        return ()
    if spec == "eagle3":
        layers = [2, num_layers // 2, num_layers - 3]
    elif spec == "dflash":  # evenly spaced from layer 2 to layer L - 2
        gaps = DFLASH_LAYERS - 1
        layers = [round(1 + i * (num_layers - 4) / gaps) + 1 for i in range(DFLASH_LAYERS)]
    else:
        try:
            layers = [int(part) for part in spec.replace(",", " ").split() or [""]]
        except ValueError:
            raise UsageError(
                f"--layers {spec!r}: expected eagle3, dflash, final, or ids such as 2,15,27"
            ) from None
    if outside := [layer for layer in layers if not 0 <= layer <= num_layers]:
        raise UsageError(
            f"--layers {spec}: layer {outside[0]} is out of range; this model has 0 to {num_layers}"
        )
    if len(set(layers)) < len(layers):
        raise UsageError(
            f"--layers {spec} repeats a layer ({layers} of {num_layers}): name distinct ids"
        )
    return tuple(sorted(layers))
