"""Options that choose which rows of which inputs go into a dump."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from hsdump.common.options import Options, split_at_commas

Weights = Annotated[
    tuple[Annotated[float, Field(ge=0, allow_inf_nan=False)], ...],
    BeforeValidator(split_at_commas),
]


class MixOptions(Options):
    help_group = "Mixing"

    sample: PositiveInt | None = None
    """Take this many conversations at random, chosen by --seed."""
    token_budget: PositiveInt | None = None
    """Take conversations at random, up to this many tokens."""
    weights: Weights = ()
    """The inputs' shares of the sample or budget, such as 3,1, in the order of --input-file."""
    seed: Annotated[int, Field(ge=0, lt=2**62)] | None = None
    drop_duplicates: bool = False
    """Of conversations with equal tokens and mask, keep the first."""
    ids_per_source: bool = False
    """Ids need be unique only within a file or dataset, whose name is put before them."""

    @property
    def draws(self) -> bool:
        """Whether rows are drawn at random, rather than all taken."""
        return bool(self.sample or self.token_budget)

    def choice(self) -> dict[str, Any]:
        """Return the options that decide which rows are taken, as a plan records them."""
        values = self.model_dump(include={"sample", "token_budget", "drop_duplicates"})
        values |= {"weights": list(self.weights), "seed": self.draws and self.seed}
        return {name: value for name, value in values.items() if value}

    @model_validator(mode="after")
    def _check_draw(self) -> Self:
        if self.sample and self.token_budget:
            raise ValueError("give --sample or --token-budget, not both")
        if self.weights and not self.draws:
            raise ValueError("--weights are shares of --sample or --token-budget: give one of them")
        if self.weights and not any(self.weights):
            raise ValueError("--weights are all zero")
        return self
