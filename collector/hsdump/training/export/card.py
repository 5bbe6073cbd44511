"""What a dump is, for `hsdump info` and for the dataset card."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from hsdump.common.terminal import printable
from hsdump.store.dump.engine_log import logged_engines
from hsdump.store.dump.engine_record import EngineRecord
from hsdump.store.dump.folder import Dump
from hsdump.store.dump.origin import Origin
from hsdump.store.dump.settings import DumpSettings
from hsdump.store.formats import FORMATS
from hsdump.store.states.layout import POST, PRE, slot_label
from hsdump.training.trainers import advise
from hsdump.training.trainers.base import Advice, Sizes

GENERATED = "<!-- Written by hsdump. Delete this line to keep your own edits. -->"


@dataclass(frozen=True)
class Description:
    settings: DumpSettings
    engine: EngineRecord | None
    origin: Origin | None
    counts: dict[str, int]  # planned and dumped conversations; tokens of the dumped ones
    advice: Advice
    engines: list[EngineRecord]  # each kind that has worked on it

    def as_json(self) -> dict[str, Any]:
        return {
            **self.settings.model_dump(mode="json"),
            **self.counts,
            "engine": self.engine and self.engine.engine,
            "proofs": [
                {
                    "engine": each.engine,
                    "conditions": each.conditions,
                    "skipped": each.proofs.skipped,
                }
                | each.proofs.model_dump()
                for each in self.engines
                if each.proofs
            ],
            "exported_from": self.origin and self.origin.source,
            "trainer_flags": self.advice.words,
        }

    def as_text(self) -> str:
        return "\n".join([aligned(self.facts()), "", printable(self.advice.text(), keep="\n")])

    def as_card(self) -> str:
        front = "---\ntags: [hidden-states, speculative-decoding, hsdump]\nviewer: false\n---"
        about = (
            "A model's hidden states, to train speculative-decoding drafters. Row t of every "
            "tensor belongs to token t, and nothing is shifted."
        )
        # Indented, so that Markdown shows names and paths as they are.
        body = "\n".join(f"    {line}".rstrip() for line in self.as_text().split("\n"))
        return "\n\n".join([front, GENERATED, "# Hidden states", about, body]) + "\n"

    def facts(self) -> dict[str, str]:
        settings, origin = self.settings, self.origin
        kwargs, layers = settings.chat_template_kwargs, ", ".join(map(str, settings.layers))
        conditions = {n: v for each in self.engines for n, v in each.conditions.items()}
        facts = {
            "Model": settings.model,
            "Revision": settings.revision or (self.engine and self.engine.revision),
            "LoRA adapter": settings.lora and f"{settings.lora_path} ({settings.lora})",
            "Size": f"{settings.num_layers} blocks, width {settings.hidden_size:,}, "
            f"vocabulary {settings.vocab_size:,}",
            "Format": f"{settings.format} (version {settings.format_version}), {settings.dtype}",
            "Layers": f"{layers} (layer k is the state after k blocks)" if layers else "none",
            "Final state": self._final_state(),
            **count_facts(self.counts),
            "Mask": f"--train-on {settings.train_on}",
            "Length limit": f"{settings.max_seq_len:,} (--on-too-long {settings.on_too_long})",
            "Chat template": settings.template_hash,
            "Template date": settings.template_date and str(settings.template_date),
            "Template arguments": kwargs and json.dumps(kwargs, ensure_ascii=False),
            "Engine": self.engine and self.engine.engine,
            "Engine flags": self.engine
            and ", ".join(f"{name} {value}" for name, value in self.engine.overrides.items()),
            "Engine conditions": ", ".join(f"{name} {value}" for name, value in conditions.items()),
            "Proofs": "; ".join(
                f"{each.proofs} ({each.engine})" for each in self.engines if each.proofs
            )
            or (self.engine and "none recorded"),
            "Exported from": origin
            and f"{origin.source} ({', then '.join(origin.earlier_dtypes)})",
        }
        return {name: str(value) for name, value in facts.items() if value}

    def _final_state(self) -> str:
        derivable = not self.engine or self.engine.norm is not None
        stored = [slot for slot in stored_slots(self.settings, derivable) if slot in (PRE, POST)]
        return ", and ".join(map(slot_label, stored)) or "none"


def count_facts(counts: dict[str, int]) -> dict[str, str]:
    return {
        "Conversations": f"{counts['dumped']:,} of {counts['planned']:,} planned",
        "Tokens": f"{counts['tokens']:,}, of which {counts['trained_tokens']:,} are trained on",
    }


def aligned(facts: dict[str, str]) -> str:
    width = max(map(len, facts))
    return "\n".join(f"{name:<{width}}  {printable(value)}" for name, value in facts.items())


def stored_slots(settings: DumpSettings, norm_is_derivable: bool) -> tuple[str, ...]:
    return FORMATS[settings.format].layout(settings.spec, norm_is_derivable).slots


def describe(dump: Dump, indexes: np.ndarray | None = None) -> Description:
    """Of all its conversations, or of these. Reads the plan and the listing, and no state."""
    survey, chosen = dump.survey(), slice(None) if indexes is None else indexes
    catalog = survey.plan.catalog(["num_tokens", "num_trained"])
    lengths, trained = (column.to_numpy()[chosen] for column in catalog.columns)
    dumped = survey.dumped[chosen]
    counts = {
        "planned": len(lengths),
        "dumped": int(dumped.sum()),
        "tokens": int(lengths[dumped].sum(dtype=np.int64)),
        "trained_tokens": int(trained[dumped].sum(dtype=np.int64)),
    }
    advice = advise(dump.root, dump.settings, Sizes(lengths, trained))
    first = EngineRecord.load(dump.root)
    engines = list(logged_engines(dump.root).values()) or ([first] if first else [])
    return Description(dump.settings, first, Origin.load(dump.root), counts, advice, engines)
