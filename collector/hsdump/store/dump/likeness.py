"""Which dumps may share a view: those whose states a trainer could not tell apart."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

from hsdump.common.errors import UsageError
from hsdump.store.dump.engine_log import logged_engines
from hsdump.store.dump.engine_record import EngineRecord
from hsdump.store.dump.folder import Dump
from hsdump.store.dump.image_setup import ImageSetup
from hsdump.store.dump.plan import Plan
from hsdump.store.dump.settings import DumpSettings

LAYERS = "the layers"


def require_alike(dumps: Sequence[Dump]) -> None:
    """Every pair is compared, since a dump may not know a fact on which two others differ."""
    if len(dumps) < 2:
        return
    for one, other in itertools.combinations(map(Maker.of, dumps), 2):
        if lines := list(one.differences(other)):
            lead = (
                f"{one.name} and {other.name} cannot share a view. Dump one of them again with the "
                "other's settings, or give them the same layers with `hsdump export`:"
            )
            raise UsageError("\n".join([lead, *lines]))


class Maker:
    """What is recorded about the model and the engine behind some states. None is not known."""

    def __init__(
        self,
        name: str,
        settings: DumpSettings,
        engine: EngineRecord | None,
        tokenizer: str | None,
        images: ImageSetup | None,
    ) -> None:
        self.name, self.model, self.engine, self.tokenizer = name, settings.model, engine, tokenizer
        self.images = images
        self.revision = settings.revision or (engine and engine.revision)
        self.facts = {
            "the model's revision or weights": self.revision,
            "the model's depth": settings.num_layers,
            "the model's width": settings.hidden_size,
            "the model's vocabulary": settings.vocab_size,
            "the LoRA adapter": settings.lora or "none",
            "the tokenizer": tokenizer,
            "images": images and str(images),
            LAYERS: ",".join(map(str, settings.layers)) or "none",
            "the final state": "stored" if settings.final_state else "left out",
        }

    @classmethod
    def of(cls, dump: Dump) -> Self:
        plan = dump.plan()
        return cls(
            str(dump.root), dump.settings, _all_engines(dump), tokenizer_of(plan), plan.images
        )

    def differences(self, other: "Maker") -> Iterator[str]:
        has_same_weights = self.revision and self.revision == other.revision
        if self.model != other.model and not has_same_weights:
            yield f"  the model: {self.model} in the first, {other.model} in the second"
        for name, value in self.facts.items():
            if None not in (value, theirs := other.facts[name]) and value != theirs:
                yield f"  {name}: {value} in the first, {theirs} in the second"
        for one, two in (self, other), (other, self):  # a missing norm shows only one way round
            if one.engine and two.engine and (conflict := one.engine.conflict(two.engine, Path())):
                yield f"  the engines, had that of {two.name} gone on with the dump of {one.name}:"
                yield from (f"  {line}" for line in conflict.split("\n")[1:])
                return


def tokenizer_of(plan: Plan) -> str | None:
    """Its hash. None if the plan needed no tokenizer, or is of version 0.1."""
    hashes = (part.tokenizer for part in plan.parts if part.num_conversations)
    return next(filter(None, hashes), None)


def _all_engines(dump: Dump) -> EngineRecord | None:
    """The first engine's record, with the conditions that only later ones have noted."""
    if not (first := EngineRecord.load(dump.root)):
        return None
    later = {
        n: v for each in logged_engines(dump.root).values() for n, v in each.conditions.items()
    }
    return first.model_copy(update={"conditions": later | first.conditions})
