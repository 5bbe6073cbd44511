"""Describes a dump or a view, for `hsdump info` and for a dump's dataset card."""

import json
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hsdump.common.options import as_list
from hsdump.common.terminal import printable
from hsdump.store.dump.engine_record import EngineRecord, logged_engines
from hsdump.store.dump.folder import Dump, Survey
from hsdump.store.dump.settings import DumpSettings, ExportRecord
from hsdump.store.dump.view import Member
from hsdump.store.formats import FORMATS
from hsdump.store.replies.status import sampling_of
from hsdump.store.states.layout import POST, PRE, slot_label
from hsdump.training.trainers import advise
from hsdump.training.trainers.base import Advice, Sizes


@dataclass(frozen=True)
class Description:
    settings: DumpSettings
    engine: EngineRecord | None  # the first that wrote to the dump
    origin: ExportRecord | None
    counts: dict[str, int]  # planned and dumped conversations; tokens of the dumped ones
    advice: Advice
    engines: list[EngineRecord]  # every kind of engine that wrote to the dump
    regenerated: dict[str, Any] | None = None  # how --regenerate sampled the replies

    def as_json(self) -> dict[str, Any]:
        proofs = [
            {
                "engine": engine.engine,
                "conditions": engine.conditions,
                "skipped": engine.proofs.skipped,
                **engine.proofs.model_dump(exclude={"known_state"}),
            }
            for engine in self.engines
            if engine.proofs
        ]
        return {
            **self.settings.model_dump(mode="json"),
            **self.counts,
            "engine": self.engine and self.engine.engine,
            "proofs": proofs,
            "exported_from": self.origin and self.origin.source,
            "regenerated": self.regenerated,
            "trainer_flags": self.advice.words,
        }

    def as_text(self) -> str:
        return "\n".join([aligned(self.facts()), "", printable(self.advice.text(), keep="\n")])

    def facts(self) -> dict[str, str]:
        """Return the lines of `hsdump info`, by label. Empty values are left out."""
        settings, origin = self.settings, self.origin
        kwargs, layers = settings.chat_template_kwargs, ", ".join(map(str, settings.layers))
        conditions = {n: v for each in self.engines for n, v in each.conditions.items()}
        overrides = self.engine.overrides if self.engine else {}
        proofs = [f"{each.proofs} ({each.engine})" for each in self.engines if each.proofs]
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
            "Window": settings.window
            and f"{settings.window:,} (states of trained tokens, and of those before them)",
            "Length limit": f"{settings.max_seq_len:,} (--on-too-long {settings.on_too_long})",
            "Chat template": settings.template_hash,
            "Template date": settings.template_date and str(settings.template_date),
            "Template arguments": kwargs and json.dumps(kwargs, ensure_ascii=False),
            "Regenerated": ", ".join(
                f"{name} {','.join(map(str, as_list(value)))}"
                for name, value in (self.regenerated or {}).items()
            ),
            "Engine": self.engine and self.engine.engine,
            "Engine flags": ", ".join(f"{name} {value}" for name, value in overrides.items()),
            "Engine conditions": ", ".join(f"{name} {value}" for name, value in conditions.items()),
            "Proofs": "; ".join(proofs) or (self.engine and "none recorded"),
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


def describe(
    dump: Dump, indexes: np.ndarray | None = None, survey: Survey | None = None
) -> Description:
    """Describe a dump, counting only the conversations in `indexes` if given. Reads no states."""
    survey = survey or dump.survey()
    chosen = Member(dump, indexes).indexes_in(survey.plan)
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
    origin, sampling = ExportRecord.load(dump.root), sampling_of(dump.root)
    return Description(dump.settings, first, origin, counts, advice, engines, sampling)


@dataclass(frozen=True)
class ViewDescription:
    root: Path
    dumps: list[tuple[Member, Description]]  # counting only the view's conversations

    @property
    def counts(self) -> dict[str, int]:
        every = [description.counts for _, description in self.dumps]
        return {name: sum(counts[name] for counts in every) for name in every[0]}

    def as_json(self) -> dict[str, Any]:
        """Return the same keys as for a dump, null where the dumps differ, plus `dumps`."""
        no_flags: dict[str, Any] = {"trainer_flags": []}  # a dump's flags would ignore the view
        every = [description.as_json() | no_flags for _, description in self.dumps]
        shared = {
            k: v if all(each[k] == v for each in every) else None for k, v in every[0].items()
        }
        dumps = [
            {"path": str(member.dump.root), "id_prefix": member.id_prefix} | own
            for (member, _), own in zip(self.dumps, every, strict=True)
        ]
        return shared | self.counts | {"dumps": dumps}

    def as_text(self) -> str:
        every = [description.facts() for _, description in self.dumps]
        names = dict.fromkeys(name for facts in every for name in facts)
        facts = {name: _side_by_side(each.get(name, "none") for each in every) for name in names}
        facts |= count_facts(self.counts)
        for number, ((member, _), own) in enumerate(zip(self.dumps, every, strict=True), 1):
            prefix = member.id_prefix and f", with ids after {member.id_prefix!r}"
            facts[f"Dump {number}"] = f"{member.dump.root}: {own['Conversations']}{prefix}"
        path = printable(shlex.quote(str(self.root)))
        advice = [
            f"This is a view. Train on it with `hsdump train TRAINER {path}`,",
            f"read it in Python with hsdump.open({str(self.root)!r}),",
            f"or copy its states: hsdump export {path} --format FORMAT --output-dir DIR",
        ]
        return "\n".join([aligned(facts), "", *advice])


def describe_view(root: Path, members: Sequence[Member]) -> ViewDescription:
    dumps = [(member, describe(member.dump, member.indexes)) for member in members]
    return ViewDescription(root.absolute(), dumps)


def _side_by_side(values: Iterable[str]) -> str:
    """Show one value if the dumps agree, else each dump's value."""
    found = list(values)
    if len(set(found)) == 1:
        return found[0]
    return "; ".join(f"dump {number}: {value}" for number, value in enumerate(found, 1))
