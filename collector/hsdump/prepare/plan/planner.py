"""Making or extending a dump's plan. Any number of processes may do so at once."""

import contextlib
import datetime
from dataclasses import dataclass, replace
from pathlib import Path

from hsdump.common.commit import remove_dead_temps
from hsdump.common.errors import HsdumpError, UsageError
from hsdump.common.globs import matching_in
from hsdump.common.model_facts import ModelFacts, read_model_facts
from hsdump.common.options import LoraOptions, ModelOptions
from hsdump.common.outages import is_file
from hsdump.common.terminal import log, printable
from hsdump.prepare.chat.encoder import Encoder
from hsdump.prepare.chat.options import TokenOptions
from hsdump.prepare.images.bytes import ImageLoader
from hsdump.prepare.images.encoder import ImageEncoder
from hsdump.prepare.plan import migration
from hsdump.prepare.plan.changes import (
    find_changes,
    forget_plan,
    require_no_removal_by_flags,
    require_no_smaller_mix,
)
from hsdump.prepare.plan.options import MixOptions
from hsdump.prepare.plan.part_builder import OvertakenError, PartBuilder
from hsdump.prepare.plan.scanner import Scanner
from hsdump.prepare.rows.columns import require_columns
from hsdump.prepare.rows.options import ImageOptions, InputOptions, RowOptions
from hsdump.prepare.rows.sources import Source, find_sources
from hsdump.store.containers.probe import probe_file_system
from hsdump.store.dump import names, ownership
from hsdump.store.dump.engine_record import EngineRecord
from hsdump.store.dump.folder import Dump, require_planned
from hsdump.store.dump.notes import LEAVES_OUT, MARKED_UNTRAINED, TRUNCATED
from hsdump.store.dump.options import OutputOptions, StateOptions, StorageOptions
from hsdump.store.dump.plan import Plan, building, commit_part, part_folder
from hsdump.store.dump.plan_part import REMOVED, PlannedInput, PlanPart
from hsdump.store.dump.settings import DumpSettings, ExportRecord, other_settings, state_settings
from hsdump.store.dump.status import describe_notes, describe_removed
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
# A plan records these token settings only when they differ from their defaults.
_OPTIONAL_TOKEN_SETTINGS = {"per_turn", "ids_per_source", "mm_processor_kwargs", "window"}


@dataclass(frozen=True)
class PlanSettings:
    """All the options that planning reads."""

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


def check_folder(request: PlanSettings) -> None:
    """Refuse an output folder that holds anything but a dump, its inputs and regenerated rows."""
    root = request.output.output_dir
    allowed = [Path(name) for name in request.inputs.input_file if is_file(name)]
    if (root / names.REGENERATED_JOURNAL).exists():
        allowed += matching_in(root, names.REGENERATED_FILES)
    ownership.require_dump_or_empty(root, allowed)


def claim_folder(request: PlanSettings) -> DumpSettings:
    """Check and save a dump's settings before its rows exist, and return them."""
    root = request.output.output_dir.absolute()
    facts, plan = read_model_facts(request.model), Plan(root)
    check_folder(request)
    _, settings = _encoder_and_settings(_with_defaults_of(plan, request), facts, plan)
    stored = DumpSettings.load(root)
    differences = stored.differences(settings) if stored else []
    if differences and _has_fixed_settings(root):
        raise UsageError(other_settings(root, differences))
    if not plan.parts:  # otherwise `make_plan` replaces the settings together with the plan
        probe_file_system(root)
        if differences:
            settings.save(root, replace=True)
        settings.claim(root)
    return settings


def make_plan(request: PlanSettings) -> Plan:
    """Return a plan that covers the input, adding a part if the dump's does not."""
    root = request.output.output_dir.absolute()
    has_input = bool(request.inputs.input_file) or not DumpSettings.exist_in(root)
    as_0_1 = migration.keeps_old_defaults(Plan(root))
    request = _with_defaults_of(Plan(root), request)
    num_needed = _num_rows_needed(request, Plan(root))
    sources = find_sources(request.inputs, num_needed, as_0_1=as_0_1) if has_input else []
    num_weights, num_inputs = len(request.mix.weights), len(request.inputs.input_file)
    if sources and num_weights not in (0, num_inputs):
        raise UsageError(
            f"--weights has {num_weights} numbers for {num_inputs} inputs: give one for each "
            "--input-file"
        )
    facts = read_model_facts(request.model)
    check_folder(request)
    # Of two processes with other settings that start together, the later one must give way.
    may_start_anew = ownership.is_dump(root)
    while True:
        with contextlib.suppress(OvertakenError):
            plan = _extend(root, request, sources, facts, may_start_anew)
            break
        may_start_anew = False
    Dump(root).hide_removed()
    if request.rows.strict and not migration.is_exempt_from_strict(plan):
        _require_no_notes(plan.parts[-1])
    return plan


def _with_defaults_of(plan: Plan, request: PlanSettings) -> PlanSettings:
    if migration.keeps_old_defaults(plan) and request.tokens.per_turn is None:
        return replace(request, tokens=request.tokens.model_copy(update={"per_turn": False}))
    return request


def _num_rows_needed(request: PlanSettings, plan: Plan) -> int | None:
    """Return how many of an input's first rows planning reads, or None if it may read all."""
    limits = [request.rows.limit, *(part.input.limit for part in plan.parts)]
    draws = request.mix.draws or any(part.shares for part in plan.parts)
    return None if draws or None in limits else max(filter(None, limits))


def _require_no_notes(part: PlanPart) -> None:
    notes = {note: tally for note, tally in part.notes.items() if note != TRUNCATED}
    lines = describe_notes(notes) + [
        f"  {tally.count:,} skipped. First at {tally.file} row {tally.row}: {tally.detail}"
        for reason, tally in part.reasons.get("skipped", {}).items()
        if reason in LEAVES_OUT and reason != MARKED_UNTRAINED
    ]
    if lines:
        heading = "rows hold something that is not used as it stands, and --strict is set:"
        raise HsdumpError("\n".join([heading, *map(printable, lines)]))


def _extend(
    root: Path,
    request: PlanSettings,
    sources: list[Source],
    facts: ModelFacts,
    may_start_anew: bool,
) -> Plan:
    """Keep, extend or replace the dump's plan. Raises OvertakenError if another process does so."""
    plan, stored = Plan(root), DumpSettings.load(root)
    encoder, settings = _encoder_and_settings(request, facts, plan)
    if not sources:
        return _stored_plan(plan, settings, has_template=bool(request.tokens.chat_template))
    for dump in filter(None, (source.dump for source in sources)):
        if dump.root.resolve() == root.resolve():
            raise UsageError(
                f"--input-file {dump.root} is the dump itself: use another --output-dir"
            )
        dump.require_tokenizer(facts.name, facts.vocab_size, encoder.tokenizer_hash)
    wanted = PlannedInput(
        fingerprints=[source.fingerprint for source in sources],
        columns=request.inputs.named_columns,
        token_settings=settings.model_dump(mode="json", include=_TOKEN_SETTINGS)
        | settings.model_dump(include=_OPTIONAL_TOKEN_SETTINGS, exclude_defaults=True),
        limit=request.rows.limit,
        mix=request.mix.choice(),
        dismissed=sorted(request.rows.dismiss),
        keep_removed=request.rows.keep_removed,
        images=request.images.choice(),
    )
    dismissed = ["*"] if migration.keeps_old_defaults(plan) else request.rows.dismiss
    scanner = Scanner(request.inputs, encoder, facts, ImageLoader(request.images), dismissed)
    images = plan.images and encoder.image_setup
    changed = find_changes(plan, stored, settings, wanted, encoder.tokenizer_hash, images)
    if may_start_anew and changed.lines and not _has_fixed_settings(root):
        log("\n".join([f"Nothing is dumped in {root} yet, so it is planned anew:", *changed.lines]))
        replaced, plan = plan, Plan(root, num_parts=0)
    elif changed.settings:
        raise UsageError(other_settings(root, changed.settings))
    else:
        replaced = None
        _require_records(root, stored, settings)
        if plan.parts and _covers(plan.parts[-1].input, wanted):
            settings.claim(root)
            migration.warn_of_changed_rows(plan, sources, scanner)
            return plan

    # A flag that the plan was made with may be for an input that this run does not name.
    accepted = plan.parts[-1].input.columns.items() if plan.parts else ()
    require_columns(sources, dict(pair for pair in wanted.columns.items() if pair not in accepted))
    can_share = FORMATS[settings.format].file_per_unit
    builder = PartBuilder(
        plan,
        sources,
        wanted,
        request.mix,
        scanner,
        rows_per_unit=max(request.storage.shard_size // settings.spec.row_bytes, 1),
        share_prefixes=can_share and not request.storage.no_shared_prefixes,
        window=settings.window,
        num_parts=len((replaced or plan).parts),
    )
    remove_dead_temps(root)
    probe_file_system(root)
    with building(root) as temp:
        part = builder.build(temp)
        require_no_smaller_mix(plan, part)
        require_no_removal_by_flags(plan, part)
        builder.check_not_overtaken()
        # The dump changes only from here on, so planning that fails leaves it as it was.
        if replaced:
            if _has_fixed_settings(root) or Plan(root).parts != replaced.parts:
                raise OvertakenError
            forget_plan(replaced)
        if replaced or not stored:
            settings.save(root, replace=bool(replaced))
        if DumpSettings.of(root).template_date != settings.template_date:
            raise OvertakenError  # by a process that started on another day
        settings.claim(root)
        if not commit_part(temp, part_folder(root, len(plan.parts))):
            raise OvertakenError
    if part.counts.get(REMOVED, 0) > plan.removed.sum():
        summary = describe_removed(part.counts[REMOVED]).strip()
        log(f"{summary}, and --keep-removed takes them back.")
    return Plan(root)


def _template_date(plan: Plan) -> datetime.date | None:
    """Return the date that the dump's template prints, even if dump.json is lost."""
    if not plan.parts:
        stored = DumpSettings.load(plan.root)
        return stored.template_date if stored else None
    dates = (p.input.token_settings.get("template_date") for p in plan.parts if p.num_conversations)
    date = next(dates, None)
    return datetime.date.fromisoformat(date) if date else None


def _has_fixed_settings(root: Path) -> bool:
    """Whether the dump is in use or is an export, and so can no longer be planned anew."""
    return ownership.is_in_use(root) or (root / ExportRecord.file_name).exists()


def _require_records(root: Path, stored: DumpSettings | None, settings: DumpSettings) -> None:
    """Refuse a folder that has states without the settings or the plan that made them."""
    if not stored and ownership.has_states(root):
        ownership.require_vouched(root, DumpSettings.file_name, settings, EngineRecord.load(root))
    commits = FORMATS[settings.format](root, settings.spec).commits()
    require_planned(commits, len(Plan(root).units))


def _stored_plan(plan: Plan, settings: DumpSettings, *, has_template: bool) -> Plan:
    """Check the settings of a run without input. It tokenizes nothing, so it needs no template."""
    if not plan.parts:
        raise UsageError(f"{plan.root} has no plan: give --input-file")
    stored = DumpSettings.of(plan.root)
    if not has_template:
        template = {"template_hash": stored.template_hash, "template_date": stored.template_date}
        settings = settings.model_copy(update=template)
    settings.claim(plan.root)
    return plan


def _covers(done: PlannedInput, wanted: PlannedInput) -> bool:
    """Whether a plan for `done` has every row of `wanted`: only its --limit may be higher."""
    far_enough = done.limit is None or (wanted.limit is not None and wanted.limit <= done.limit)
    return far_enough and done == wanted.model_copy(update={"limit": done.limit})


def _encoder_and_settings(
    request: PlanSettings, facts: ModelFacts, plan: Plan
) -> tuple[Encoder, DumpSettings]:
    date = request.tokens.template_date or _template_date(plan) or datetime.date.today()
    limit = _length_limit(request.tokens.max_seq_len, facts, plan)
    request = replace(request, tokens=request.tokens.model_copy(update={"max_seq_len": limit}))
    encoder = _make_encoder(request, facts, date, migration.keeps_old_defaults(plan))
    if facts.short_rope_length and limit < facts.short_rope_length:
        encoder.too_long_remedy = (
            "this model gives other states for every token when it is served with a context over "
            f"{facts.short_rope_length}. If yours is, set --max-seq-len to that context"
        )
    elif limit >= facts.length_limit(None) and not facts.short_rope_length:
        encoder.too_long_remedy = "the model has no more positions, so use --on-too-long truncate"
    return encoder, _dump_settings(request, facts, encoder, date)


def _length_limit(given: int | None, facts: ModelFacts, plan: Plan) -> int:
    """Decide the dump's limit. One that has begun keeps its own, unless the user names another."""
    stored = DumpSettings.load(plan.root)
    own = stored and stored.max_seq_len
    if not stored and plan.parts:
        own = plan.parts[-1].input.token_settings.get("max_seq_len")
    has_begun = _has_fixed_settings(plan.root) or (plan.root / names.REGENERATED).exists()
    return own if own and has_begun and given in (None, own) else facts.length_limit(given)


def _make_encoder(
    request: PlanSettings, facts: ModelFacts, date: datetime.date, as_0_1: bool
) -> Encoder:
    tokens, limit = request.tokens, request.tokens.max_seq_len
    assert limit
    if tokens.on_too_long == "truncate":
        limit = facts.longest(limit)
    tokens = tokens.model_copy(update={"template_date": date, "max_seq_len": limit})
    if facts.image_token is not None:
        return ImageEncoder(request.model, tokens, facts.image_token, as_0_1=as_0_1)
    if tokens.mm_processor_kwargs:
        raise UsageError(f"{request.model.model} takes no images: drop --mm-processor-kwargs")
    return Encoder(request.model, tokens, as_0_1=as_0_1)


def _dump_settings(
    request: PlanSettings, facts: ModelFacts, encoder: Encoder, date: datetime.date
) -> DumpSettings:
    spec = StateSpec(
        layers=request.states.layer_ids(facts.num_layers),
        final_state=not request.states.no_final_state,
        dtype=request.storage.dtype or facts.dtype,
        hidden_size=facts.hidden_size,
        window=request.storage.window,
    )
    tokens = request.tokens
    return state_settings(
        facts,
        spec,
        request.storage.format,
        request.lora.lora_path,
        template_hash=encoder.template_hash,
        template_date=date if encoder.uses_date else None,
        chat_template_kwargs=tokens.chat_template_kwargs,
        train_on=tokens.train_on,
        max_seq_len=tokens.max_seq_len,
        on_too_long=tokens.on_too_long,
        per_turn=tokens.per_turn,
        mm_processor_kwargs=tokens.mm_processor_kwargs,
        ids_per_source=request.mix.ids_per_source,
    )
