"""How the requested settings differ from a dump's plan, and removing a plan to start anew."""

import json
from dataclasses import dataclass

from hsdump.common.commit import storage_errors
from hsdump.common.errors import UsageError
from hsdump.common.options import flag
from hsdump.prepare.plan import migration
from hsdump.store.dump.engine_record import EngineRecord, logged_engines
from hsdump.store.dump.folder import Dump
from hsdump.store.dump.image_setup import ImageSetup
from hsdump.store.dump.plan import Plan
from hsdump.store.dump.plan_part import ABSENT, REMOVED, PlannedInput, PlanPart
from hsdump.store.dump.settings import DumpSettings


@dataclass(frozen=True)
class Changes:
    """The differences from a plan, as lines of a message. Any of them replans an empty dump."""

    settings: list[str]  # a dump that has states refuses these
    choices: list[str]  # a dump that has states is extended under these

    @property
    def lines(self) -> list[str]:
        return self.settings + self.choices


def find_changes(
    plan: Plan,
    stored: DumpSettings | None,
    settings: DumpSettings,
    wanted: PlannedInput,
    tokenizer: str | None,
    images: ImageSetup | None,
) -> Changes:
    conflicts = stored.differences(settings) if stored else []
    parts = [part for part in plan.parts if part.num_conversations]
    for part in parts:  # dump.json may be lost, or belong to another plan
        conflicts = conflicts or _differences(part.input.token_settings, wanted.token_settings)
    if any(part.tokenizer not in (None, tokenizer) for part in parts):
        conflicts.append("  the model's tokenizer has changed")
    if plan.images and plan.images.processor != (images and images.processor):
        conflicts.append("  the model's image processor has changed")

    before = plan.parts[-1].input if plan.parts else wanted
    choices = []
    if before.fingerprints == wanted.fingerprints:
        choices += _differences(before.columns, wanted.columns)
        if withdrawn := sorted({*before.dismissed} - {*wanted.dismissed}):
            choices.append(f"  --dismiss: {', '.join(withdrawn)} in the plan, and not now")
    elif wanted.mix.keys() & {"sample", "token_budget"}:
        choices.append("  the input has changed, and with it the rows that are drawn")
    choices += migration.reasons_to_replan(plan) + _differences(before.mix, wanted.mix)
    return Changes(conflicts, choices)


def require_no_smaller_mix(plan: Plan, new: PlanPart) -> None:
    """Refuse a new mix that leaves out planned conversations, since the dump would keep them."""
    if not plan.parts or new.input.limit:
        return
    old = plan.parts[-1]
    num_left_out = new.counts.get(ABSENT, 0) - old.counts.get(ABSENT, 0)
    differences = _differences(old.input.mix, new.input.mix)
    if num_left_out > 0 and differences:
        heading = (
            f"{plan.root} has {num_left_out:,} conversations that this mix leaves out. Use the "
            "dump's mix, a larger one or another --output-dir; `hsdump select` takes a part of a "
            "dump:"
        )
        raise UsageError("\n".join([heading, *differences]))


def require_no_removal_by_flags(plan: Plan, new: PlanPart) -> None:
    """Refuse to remove conversations while rows are read in a new way: a flag may be forgotten."""
    num_removed = new.counts.get(REMOVED, 0) - int(plan.removed.sum())
    *earlier, flags = (part.input.columns | part.input.images for part in [*plan.parts, new])
    if num_removed > 0 and flags not in earlier:
        heading = (
            f"{plan.root} has {num_removed:,} conversations that the input does not give with "
            "these flags. Use the dump's flags, --keep-removed or another --output-dir:"
        )
        raise UsageError("\n".join([heading, *_differences(earlier[-1], flags)]))


def forget_plan(plan: Plan) -> None:
    """Remove a plan with its failure and engine records. The dump must hold no states."""
    if DumpSettings.exist_in(plan.root):
        dump = Dump(plan.root)
        for index, failure in dump.survey().failures.items():
            dump.forget_failure(failure.unit, index)
    with storage_errors(plan.root):
        if EngineRecord.load(plan.root):
            (plan.root / EngineRecord.file_name).unlink()
        for path in logged_engines(plan.root):
            path.unlink()
        plan.discard()


def _differences(old: dict[str, object], new: dict[str, object]) -> list[str]:
    return [
        f"  {flag(name)}: {json.dumps(old.get(name))} in the plan, {json.dumps(new.get(name))} now"
        for name in sorted(old.keys() | new.keys())
        if old.get(name) != new.get(name)
    ]
