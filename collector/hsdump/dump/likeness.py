"""Which dumps may share a view: those whose states a trainer could not tell apart."""

import itertools
from collections.abc import Iterator, Sequence

from hsdump.core.errors import UsageError
from hsdump.dump.engine_log import logged_engines
from hsdump.dump.engine_record import EngineRecord
from hsdump.dump.folder import Dump


def require_alike(dumps: Sequence[Dump]) -> None:
    """Every pair is compared, since a dump may not know a fact on which two others differ."""
    if len(dumps) < 2:
        return
    for one, other in itertools.combinations(map(_Maker, dumps), 2):
        if lines := list(one.differences(other)):
            lead = (
                f"{one.root} and {other.root} cannot share a view. Dump one of them again with the "
                "other's settings, or give them the same layers with `hsdump export`:"
            )
            raise UsageError("\n".join([lead, *lines]))


class _Maker:
    """What is recorded about the model and the engines behind a dump. None is not known."""

    def __init__(self, dump: Dump) -> None:
        settings, self.root = dump.settings, dump.root
        self.model, self.engine = settings.model, _all_engines(dump)
        self.revision = settings.revision or (self.engine and self.engine.revision)
        tokenizers = (part.tokenizer for part in dump.plan().parts if part.num_conversations)
        self.facts = {
            "the model's revision or weights": self.revision,
            "the model's depth": settings.num_layers,
            "the model's width": settings.hidden_size,
            "the model's vocabulary": settings.vocab_size,
            "the LoRA adapter": settings.lora or "none",
            "the tokenizer": next(filter(None, tokenizers), None),
            "the layers": ",".join(map(str, settings.layers)) or "none",
            "the final state": "stored" if settings.final_state else "left out",
        }

    def differences(self, other: "_Maker") -> Iterator[str]:
        has_same_weights = self.revision and self.revision == other.revision
        if self.model != other.model and not has_same_weights:
            yield f"  the model: {self.model} in the first, {other.model} in the second"
        for name, value in self.facts.items():
            if None not in (value, theirs := other.facts[name]) and value != theirs:
                yield f"  {name}: {value} in the first, {theirs} in the second"
        if self.engine and other.engine:
            for one, two in ((self, other), (other, self)):
                assert one.engine and two.engine
                if conflict := one.engine.conflict(two.engine, one.root):
                    yield f"  the engines, had that of {two.root} gone on with {one.root}:"
                    yield from (f"  {line}" for line in conflict.split("\n")[1:])
                    return


def _all_engines(dump: Dump) -> EngineRecord | None:
    """The first engine's record, with the conditions that only later ones have noted."""
    if not (first := EngineRecord.load(dump.root)):
        return None
    later = {
        n: v for each in logged_engines(dump.root).values() for n, v in each.conditions.items()
    }
    return first.model_copy(update={"conditions": later | first.conditions})
