"""Making or extending a dump's plan. Any number of processes may do so at once."""

import contextlib
import datetime
import os
from dataclasses import dataclass
from pathlib import Path

from hsdump.common.commit import remove_dead_temps
from hsdump.common.errors import HsdumpError, UsageError
from hsdump.common.model_facts import ModelFacts, read_model_facts
from hsdump.common.options import LoraOptions, ModelOptions
from hsdump.common.terminal import log
from hsdump.prepare.chat.encoder import Encoder
from hsdump.prepare.chat.options import TokenOptions
from hsdump.prepare.images.bytes import ImageLoader
from hsdump.prepare.images.encoder import ImageEncoder
from hsdump.prepare.plan.changes import changes, forget_plan, mix_changes
from hsdump.prepare.plan.older_plans import as_when_planned, warn_of_other_reading
from hsdump.prepare.plan.options import MixOptions
from hsdump.prepare.plan.part_builder import OvertakenError, PartBuilder
from hsdump.prepare.plan.scanner import Scanner
from hsdump.prepare.rows.options import ImageOptions, InputOptions, RowOptions
from hsdump.prepare.rows.sources import Source, find_sources
from hsdump.prepare.rows.unused import report_unused
from hsdump.store.containers.probe import probe_file_system
from hsdump.store.dump import names, ownership
from hsdump.store.dump.engine_record import EngineRecord
from hsdump.store.dump.folder import require_planned
from hsdump.store.dump.notes import TRUNCATED
from hsdump.store.dump.options import OutputOptions, StateOptions, StorageOptions
from hsdump.store.dump.plan import Plan, building, commit_part, part_folder
from hsdump.store.dump.plan_part import ABSENT, READING, PlannedInput, PlanPart
from hsdump.store.dump.settings import DumpSettings, ExportRecord, other_settings, state_settings
from hsdump.store.dump.status import describe_notes
from hsdump.store.formats import FORMATS
from hsdump.store.states.layout import StateSpec

_TOKEN_SETTINGS = {
    "vocab_size",
    "template_hash",
    "template_date",
    "chat_template_kwargs",
    "train_on",
    "max_seq_len",
    "on_too_long",
}
# Recorded only if they are set, as earlier plans lack them.
_SWITCHES = {"per_turn", "ids_per_source", "mm_processor_kwargs"}


@dataclass(frozen=True)
class PlanSettings:
    model: ModelOptions
    lora: LoraOptions
    inputs: InputOptions
    images: ImageOptions
    rows: RowOptions
    mix: MixOptions
    tokens: TokenOptions
    states: StateOptions
    storage: StorageOptions
    output: OutputOptions


def check_folder(asked: PlanSettings) -> None:
    root = asked.output.output_dir
    own = root.glob(names.REGENERATED_FILES) if (root / names.REGENERATED_JOURNAL).exists() else ()
    inputs = (Path(name) for name in asked.inputs.input_file if os.path.isfile(name))
    ownership.require_dump_or_empty(root, [*own, *inputs])


def make_plan(asked: PlanSettings) -> Plan:
    """Return a plan that covers the input, adding a part if the dump's does not."""
    root = asked.output.output_dir.absolute()
    has_input = bool(asked.inputs.input_file) or not DumpSettings.exist_in(root)
    sources = find_sources(asked.inputs) if has_input else []
    if sources and len(asked.mix.weights) not in (0, len(asked.inputs.input_file)):
        raise UsageError(
            f"--weights has {len(asked.mix.weights)} numbers for {len(asked.inputs.input_file)} "
            "inputs: give one for each --input-file"
        )
    facts = read_model_facts(asked.model)
    check_folder(asked)
    # Of two processes with other settings that start together, the later one must give way.
    may_start_anew = ownership.is_dump(root)
    while True:
        with contextlib.suppress(OvertakenError):
            plan = _extend(root, asked, sources, facts, may_start_anew)
            break
        may_start_anew = False
    if asked.rows.strict:
        _require_all_used(plan.parts[-1])
    return plan


def _require_all_used(part: PlanPart) -> None:
    """What an earlier release planned was no error then, and stays none."""
    notes = {note: tally for note, tally in part.notes.items() if note != TRUNCATED}
    if notes and part.reading == READING:
        lead = "rows hold something that is not used as it stands, and --strict is set:"
        raise HsdumpError("\n".join([lead, *describe_notes(notes)]))


def _extend(
    root: Path, asked: PlanSettings, sources: list[Source], facts: ModelFacts, may_start_anew: bool
) -> Plan:
    plan, stored = Plan(root), DumpSettings.load(root)
    date = asked.tokens.template_date or _date_of(plan) or datetime.date.today()
    encoder = _encoder(asked, facts, date)
    settings = _settings(asked, facts, encoder, date)
    if not sources:
        return _as_planned(plan, settings, has_template=bool(asked.tokens.chat_template))
    wanted = PlannedInput(
        fingerprints=[source.fingerprint for source in sources],
        columns=asked.inputs.named_columns,
        token_settings=settings.model_dump(mode="json", include=_TOKEN_SETTINGS)
        | settings.model_dump(include=_SWITCHES, exclude_defaults=True),
        limit=asked.rows.limit,
        mix=asked.mix.choice(),
        dismissed=sorted(asked.rows.dismiss),
        images=asked.images.choice(),
    )
    scanner = Scanner(asked.inputs, encoder, facts, ImageLoader(asked.images))
    images = plan.images and encoder.image_setup
    changed = changes(plan, stored, settings, wanted, encoder.tokenizer_hash, images)
    if may_start_anew and changed.lines and not _is_bound(root):
        log("\n".join([f"Nothing is dumped in {root} yet, so it is planned anew:", *changed.lines]))
        earlier, plan = plan, Plan(root, num_parts=0)
    elif changed.settings:
        raise UsageError(other_settings(root, changed.settings))
    else:
        earlier = None
        _require_records(root, stored, settings)
        if plan.parts and _covers(plan.parts[-1].input, as_when_planned(plan, wanted)):
            settings.claim(root)
            report_unused(plan.parts[-1].unused_columns, wanted.columns, strict=asked.rows.strict)
            warn_of_other_reading(plan, sources, scanner)
            return plan

    can_share = FORMATS[settings.format].file_per_unit
    builder = PartBuilder(
        plan,
        sources,
        wanted,
        asked.mix,
        scanner,
        rows_per_unit=max(asked.storage.shard_size // settings.spec.row_bytes, 1),
        share_prefixes=can_share and not asked.storage.no_shared_prefixes,
        num_parts=len((earlier or plan).parts),
    )
    remove_dead_temps(root)
    probe_file_system(root)
    with building(root) as temp:
        part = builder.build(temp)
        report_unused(part.unused_columns, wanted.columns, strict=asked.rows.strict)
        _require_no_smaller_mix(plan, part)
        builder.check_not_overtaken()
        # Only now, so that planning that fails or is stopped leaves the folder as it was.
        if earlier:
            if _is_bound(root) or Plan(root).parts != earlier.parts:
                raise OvertakenError
            forget_plan(earlier)
        if earlier or not stored:
            settings.save(root, replace=bool(earlier))
        if DumpSettings.of(root).template_date != settings.template_date:
            raise OvertakenError  # by a process that started on another day
        settings.claim(root)
        if not commit_part(temp, part_folder(root, len(plan.parts))):
            raise OvertakenError
    plan = Plan(root)
    warn_of_other_reading(plan, sources, scanner)
    return plan


def _require_no_smaller_mix(plan: Plan, new: PlanPart) -> None:
    """A dump keeps all that it has planned, so it would end up as neither mix."""
    old = plan.parts[-1] if plan.parts else new
    lost = new.counts.get(ABSENT, 0) - old.counts.get(ABSENT, 0)
    if lost > 0 and not new.input.limit and (lines := mix_changes(old.input, new.input)):
        lead = (
            f"{plan.root} has {lost:,} conversations that this mix leaves out. Use its own, a "
            "larger one or another --output-dir; `hsdump select` takes a part of a dump:"
        )
        raise UsageError("\n".join([lead, *lines]))


def _date_of(plan: Plan) -> datetime.date | None:
    """From the plan, which has it also when dump.json is lost."""
    dates = (p.input.token_settings.get("template_date") for p in plan.parts if p.num_conversations)
    if date := next(dates, None):
        return datetime.date.fromisoformat(date)
    stored = None if plan.parts else DumpSettings.load(plan.root)
    return stored.template_date if stored else None


def _is_bound(root: Path) -> bool:
    """Whether the settings must stay as they are."""
    return ownership.is_in_use(root) or (root / ExportRecord.file_name).exists()


def _require_records(root: Path, stored: DumpSettings | None, settings: DumpSettings) -> None:
    """States are taken up only under the settings and the plan that made them."""
    if not stored and ownership.has_states(root):
        ownership.require_vouched(root, DumpSettings.file_name, settings, EngineRecord.load(root))
    commits = FORMATS[settings.format](root, settings.spec).commits()
    require_planned(commits, len(Plan(root).units))


def _as_planned(plan: Plan, settings: DumpSettings, *, has_template: bool) -> Plan:
    """With no input, nothing is tokenized, so the dump's template need not be at hand."""
    if not plan.parts:
        raise UsageError(f"{plan.root} has no plan: give --input-file")
    stored = DumpSettings.of(plan.root)
    own = {"template_hash": stored.template_hash, "template_date": stored.template_date}
    settings.model_copy(update={} if has_template else own).claim(plan.root)
    return plan


def _covers(done: PlannedInput, wanted: PlannedInput) -> bool:
    far_enough = done.limit is None or (wanted.limit is not None and wanted.limit <= done.limit)
    return far_enough and done == wanted.model_copy(update={"limit": done.limit})


def _encoder(asked: PlanSettings, facts: ModelFacts, date: datetime.date) -> Encoder:
    tokens, limit = asked.tokens, asked.tokens.max_seq_len
    if tokens.on_too_long == "truncate":
        limit = facts.longest(limit)
    tokens = tokens.model_copy(update={"template_date": date, "max_seq_len": limit})
    if facts.image_token is not None:
        return ImageEncoder(asked.model, tokens, facts.image_token)
    if tokens.mm_processor_kwargs:
        raise UsageError(f"{asked.model.model} takes no images: drop --mm-processor-kwargs")
    return Encoder(asked.model, tokens)


def _settings(
    asked: PlanSettings, facts: ModelFacts, encoder: Encoder, date: datetime.date
) -> DumpSettings:
    spec = StateSpec(
        layers=asked.states.layer_ids(facts.num_layers),
        final_state=not asked.states.no_final_state,
        dtype=asked.storage.dtype or facts.dtype,
        hidden_size=facts.hidden_size,
    )
    tokens = asked.tokens
    return state_settings(
        facts,
        spec,
        asked.storage.format,
        asked.lora.lora_path,
        template_hash=encoder.template_hash,
        template_date=date if encoder.uses_date else None,
        chat_template_kwargs=tokens.chat_template_kwargs,
        train_on=tokens.train_on,
        max_seq_len=tokens.max_seq_len,
        on_too_long=tokens.on_too_long,
        per_turn=tokens.per_turn,
        mm_processor_kwargs=tokens.mm_processor_kwargs,
        ids_per_source=asked.mix.ids_per_source,
    )
