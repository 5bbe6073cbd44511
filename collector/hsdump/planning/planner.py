"""Making or extending a dump's plan. Any number of processes may do so at once."""

import contextlib
import datetime
import os

from hsdump.config import RunConfig
from hsdump.core.errors import UsageError
from hsdump.core.model_facts import ModelFacts, captured_layers, read_model_facts
from hsdump.core.weights import weights_revision
from hsdump.dump.plan import Plan, building, commit_part, part_folder
from hsdump.dump.plan_part import PlannedInput
from hsdump.dump.settings import FILE_NAME, DumpSettings
from hsdump.files.commit import commit_bytes, remove_dead_temps
from hsdump.inputs.options import InputOptions
from hsdump.inputs.sources import Source, find_sources
from hsdump.planning.part_builder import OvertakenError, PartBuilder
from hsdump.planning.scanner import Scanner
from hsdump.states.layout import resolve_format
from hsdump.tokens.encoder import Encoder

_COLUMN_FLAGS = {name for name in InputOptions.model_fields if name.endswith("_column")}
_TOKEN_SETTINGS = {
    "vocab_size",
    "template_hash",
    "template_date",
    "chat_template_kwargs",
    "train_on",
    "max_seq_len",
    "on_too_long",
}


def make_plan(config: RunConfig) -> Plan:
    """Return a plan that covers the input, adding a part if the dump's does not."""
    sources = find_sources(config)
    facts = read_model_facts(config)
    while True:
        with contextlib.suppress(OvertakenError):
            return _extend(Plan(config.output_dir), config, sources, facts)


def _extend(plan: Plan, config: RunConfig, sources: list[Source], facts: ModelFacts) -> Plan:
    root = plan.root
    stored = DumpSettings.load(root) if (root / FILE_NAME).exists() else None
    # A try that found no usable row binds nothing: the user will retry with other settings.
    was_futile = bool(plan.parts) and not plan.num_conversations
    dump_date = stored.template_date if stored and not was_futile else None
    date = config.template_date or dump_date or datetime.date.today()
    encoder = _encoder(config, facts, date)
    settings = _settings(config, facts, encoder, date)
    if stored and not was_futile:
        settings.claim(root)
    wanted = PlannedInput(
        fingerprints=[source.fingerprint for source in sources],
        columns=config.model_dump(include=_COLUMN_FLAGS, exclude_none=True),
        token_settings=settings.model_dump(mode="json", include=_TOKEN_SETTINGS),
        limit=config.limit,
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
        and (not was_futile or stored == settings)
    ):
        if not stored:
            settings.claim(root)
        return plan

    builder = PartBuilder(
        plan,
        sources,
        wanted,
        Scanner(config, encoder, facts),
        rows_per_unit=max(config.shard_size // settings.row_bytes(), 1),
        share_prefixes=settings.format == "shards" and not config.no_shared_prefixes,
    )
    remove_dead_temps(root)
    with building(root) as temp:
        builder.build(temp)
        builder.check_not_overtaken()
        # The folder is claimed only now, so that a pass that fails or is stopped binds nothing.
        document = settings.model_dump_json(indent=2).encode() + b"\n"
        if stored != settings and not commit_bytes(
            root, root / FILE_NAME, document, replace=was_futile
        ):
            if not stored and DumpSettings.load(root).template_date != settings.template_date:
                raise OvertakenError  # by a process on the other side of midnight
            settings.claim(root)
        if not commit_part(temp, part_folder(root, len(plan.parts))):
            raise OvertakenError
    return Plan(root)


def _covers(done: PlannedInput, wanted: PlannedInput) -> bool:
    far_enough = done.limit is None or (wanted.limit is not None and wanted.limit <= done.limit)
    return far_enough and done == wanted.model_copy(update={"limit": done.limit})


def _encoder(config: RunConfig, facts: ModelFacts, date: datetime.date) -> Encoder:
    limit = config.max_seq_len
    if config.on_too_long == "truncate":
        limit = min(limit, facts.max_positions or limit)
    return Encoder(config, config.model_copy(update={"template_date": date, "max_seq_len": limit}))


def _settings(
    config: RunConfig, facts: ModelFacts, encoder: Encoder, date: datetime.date
) -> DumpSettings:
    layers = captured_layers(config, facts.num_layers)
    final_state, dtype = not config.no_final_state, config.dtype or facts.dtype
    adapter = os.fspath(config.lora_path) if config.lora_path else None
    return DumpSettings(
        format=resolve_format(config.format, layers, final_state, dtype),
        model=facts.name,
        revision=facts.revision,
        lora=_adapter_revision(adapter) if adapter else None,
        lora_path=os.path.abspath(adapter) if adapter else None,
        num_layers=facts.num_layers,
        hidden_size=facts.hidden_size,
        vocab_size=facts.vocab_size,
        layers=layers,
        final_state=final_state,
        dtype=dtype,
        template_hash=encoder.template_hash,
        template_date=date if encoder.uses_date else None,
        chat_template_kwargs=config.chat_template_kwargs,
        train_on=config.train_on,
        max_seq_len=config.max_seq_len,
        on_too_long=config.on_too_long,
    )


def _adapter_revision(folder: str) -> str:
    """Never None: that would read as no adapter, and let a resume mix the two."""
    if not os.path.isdir(folder) or not (revision := weights_revision(folder)):
        raise UsageError(f"--lora {folder}: expected a folder with an adapter's weights")
    return revision
