"""How a request differs from what a dump was planned with, and giving up that plan."""

import json
from dataclasses import dataclass

from hsdump.common.commit import storage_errors
from hsdump.common.options import flag
from hsdump.store.dump.engine_record import EngineRecord, logged_engines
from hsdump.store.dump.folder import Dump
from hsdump.store.dump.image_setup import ImageSetup
from hsdump.store.dump.plan import Plan
from hsdump.store.dump.plan_part import READING, PlannedInput
from hsdump.store.dump.settings import DumpSettings


@dataclass(frozen=True)
class Changes:
    """A line for each difference."""

    settings: list[str]  # these cannot share a dump
    choices: list[str]  # these can, but are more often the correction of a mistake

    @property
    def lines(self) -> list[str]:
        return self.settings + self.choices


def changes(
    plan: Plan,
    stored: DumpSettings | None,
    settings: DumpSettings,
    wanted: PlannedInput,
    tokenizer: str | None,
    images: ImageSetup | None,
) -> Changes:
    found = stored.differences(settings) if stored else []
    parts = [part for part in plan.parts if part.num_conversations]
    for part in parts:  # dump.json may be lost, or not the plan's own
        found = found or _lines(part.input.token_settings, wanted.token_settings)
    if any(part.tokenizer not in (None, tokenizer) for part in parts):
        found.append("  the model's tokenizer has changed")
    if plan.images and plan.images.processor != (images and images.processor):
        found.append("  the model's image processor has changed")
    before = plan.parts[-1].input if plan.parts else wanted
    is_same_input = before.fingerprints == wanted.fingerprints
    choices = _lines(before.columns, wanted.columns) if is_same_input else []
    if not is_same_input and wanted.mix.keys() & {"sample", "token_budget"}:
        choices.append("  the input has changed, and with it the draw")
    if plan.parts and not parts and plan.parts[-1].reading < READING:
        choices.append("  an earlier release could use no row")
    return Changes(found, choices + mix_changes(before, wanted))


def mix_changes(before: PlannedInput, wanted: PlannedInput) -> list[str]:
    return _lines(before.mix, wanted.mix)


def forget_plan(plan: Plan) -> None:
    """For a dump without states: remove the plan, and what was recorded under it."""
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


def _lines(then: dict[str, object], now: dict[str, object]) -> list[str]:
    return [
        f"  {flag(name)}: {json.dumps(then.get(name))} in the plan, {json.dumps(now.get(name))} now"
        for name in sorted(then.keys() | now.keys())
        if then.get(name) != now.get(name)
    ]
