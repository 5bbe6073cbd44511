"""Making or extending a dump's plan. Any number of processes may do so at once."""

import contextlib
import datetime
import os
from dataclasses import asdict, dataclass

from hsdump.core.errors import UsageError
from hsdump.core.model_facts import ModelFacts, read_model_facts
from hsdump.core.options import LoraOptions, ModelOptions
from hsdump.core.weights import weights_revision
from hsdump.dump.options import OutputOptions, StateOptions, StorageOptions
from hsdump.dump.plan import Plan, building, commit_part, part_folder
from hsdump.dump.plan_part import PlannedInput
from hsdump.dump.settings import DumpSettings
from hsdump.files.commit import remove_dead_temps
from hsdump.formats.base import FORMATS
from hsdump.inputs.options import InputOptions, RowOptions
from hsdump.inputs.sources import Source, find_sources
from hsdump.planning.part_builder import OvertakenError, PartBuilder
from hsdump.planning.scanner import Scanner
from hsdump.states.layout import StateSpec
from hsdump.tokens.encoder import Encoder
from hsdump.tokens.options import TokenOptions

_TOKEN_SETTINGS = {
    "vocab_size",
    "template_hash",
    "template_date",
    "chat_template_kwargs",
    "train_on",
    "max_seq_len",
    "on_too_long",
}


@dataclass(frozen=True)
class PlanSettings:
    model: ModelOptions
    lora: LoraOptions
    inputs: InputOptions
    rows: RowOptions
    tokens: TokenOptions
    states: StateOptions
    storage: StorageOptions
    output: OutputOptions


def make_plan(asked: PlanSettings) -> Plan:
    """Return a plan that covers the input, adding a part if the dump's does not."""
    sources = find_sources(asked.inputs)
    facts = read_model_facts(asked.model)
    while True:
        with contextlib.suppress(OvertakenError):
            return _extend(Plan(asked.output.output_dir), asked, sources, facts)


def _extend(plan: Plan, asked: PlanSettings, sources: list[Source], facts: ModelFacts) -> Plan:
    root = plan.root
    stored = DumpSettings.load(root)
    # If no row could be planned, the user will try other settings, so those stored do not bind.
    plan_is_empty = bool(plan.parts) and not plan.num_conversations
    dump_date = stored.template_date if stored and not plan_is_empty else None
    date = asked.tokens.template_date or dump_date or datetime.date.today()
    encoder = _encoder(asked, facts, date)
    settings = _settings(asked, facts, encoder, date)
    if stored and not plan_is_empty:
        settings.claim(root)
    wanted = PlannedInput(
        fingerprints=[source.fingerprint for source in sources],
        columns={
            flag: name for flag, name in asked.inputs.column_flags().items() if name is not None
        },
        token_settings=settings.model_dump(mode="json", include=_TOKEN_SETTINGS),
        limit=asked.rows.limit,
    )
    if any(
        p.num_conversations and p.input.token_settings != wanted.token_settings for p in plan.parts
    ):
        raise UsageError(
            f"the plan in {root} was tokenized with other settings: use those in its part.json, "
            "or another --output-dir"
        )
    if (
        plan.parts
        and _covers(plan.parts[-1].input, wanted)
        and (not plan_is_empty or stored == settings)
    ):
        if not stored:
            settings.claim(root)
        return plan

    can_share = FORMATS[settings.format].file_per_unit
    builder = PartBuilder(
        plan,
        sources,
        wanted,
        Scanner(asked.inputs, encoder, facts),
        rows_per_unit=max(asked.storage.shard_size // settings.spec.row_bytes, 1),
        share_prefixes=can_share and not asked.storage.no_shared_prefixes,
    )
    remove_dead_temps(root)
    with building(root) as temp:
        builder.build(temp)
        builder.check_not_overtaken()
        # Saved only now, so that planning that fails or is stopped leaves no settings behind.
        if stored != settings and not settings.save(root, replace=plan_is_empty):
            if not stored and DumpSettings.of(root).template_date != settings.template_date:
                raise OvertakenError  # by a process that started on another day
            settings.claim(root)
        if not commit_part(temp, part_folder(root, len(plan.parts))):
            raise OvertakenError
    return Plan(root)


def _covers(done: PlannedInput, wanted: PlannedInput) -> bool:
    far_enough = done.limit is None or (wanted.limit is not None and wanted.limit <= done.limit)
    return far_enough and done == wanted.model_copy(update={"limit": done.limit})


def _encoder(asked: PlanSettings, facts: ModelFacts, date: datetime.date) -> Encoder:
    tokens, limit = asked.tokens, asked.tokens.max_seq_len
    if tokens.on_too_long == "truncate":
        limit = facts.longest(limit)
    return Encoder(
        asked.model, tokens.model_copy(update={"template_date": date, "max_seq_len": limit})
    )


def _settings(
    asked: PlanSettings, facts: ModelFacts, encoder: Encoder, date: datetime.date
) -> DumpSettings:
    spec = StateSpec(
        layers=asked.states.layer_ids(facts.num_layers),
        final_state=not asked.states.no_final_state,
        dtype=asked.storage.dtype or facts.dtype,
        hidden_size=facts.hidden_size,
    )
    adapter, tokens = asked.lora.lora_path, asked.tokens
    return DumpSettings(
        format=FORMATS[asked.storage.format].resolve(spec).name,
        model=facts.name,
        revision=facts.revision,
        lora=_adapter_revision(adapter) if adapter else None,
        lora_path=os.path.abspath(adapter) if adapter else None,
        num_layers=facts.num_layers,
        vocab_size=facts.vocab_size,
        **asdict(spec),
        template_hash=encoder.template_hash,
        template_date=date if encoder.uses_date else None,
        chat_template_kwargs=tokens.chat_template_kwargs,
        train_on=tokens.train_on,
        max_seq_len=tokens.max_seq_len,
        on_too_long=tokens.on_too_long,
    )


def _adapter_revision(folder: str) -> str:
    """Never None: that would read as no adapter, and let a resume mix the two."""
    if not os.path.isdir(folder) or not (revision := weights_revision(folder)):
        raise UsageError(f"--lora {folder}: expected a folder with an adapter's weights")
    return revision
