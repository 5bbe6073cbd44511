"""What an export will hold, and making its folder a dump with the source's plan."""

from dataclasses import asdict
from pathlib import Path

from hsdump.core.errors import UsageError
from hsdump.core.layers import resolve_layers
from hsdump.core.terminal import log, printable
from hsdump.dump.engine_log import log_engine, logged_engines
from hsdump.dump.engine_record import EngineRecord
from hsdump.dump.folder import Dump
from hsdump.dump.origin import Origin
from hsdump.dump.ownership import has_states, require_dump_or_empty, require_vouched
from hsdump.dump.plan import Plan
from hsdump.dump.settings import DumpSettings
from hsdump.exporting.card import stored_slots
from hsdump.exporting.options import ExportConfig
from hsdump.files.commit import remove_dead_temps
from hsdump.files.probe import probe_file_system
from hsdump.formats.base import FORMATS
from hsdump.states.layout import POST, PRE, StateSpec, slot_label
from hsdump.states.norm import FinalNorm


def create_export(
    config: ExportConfig, source: Dump, plan: Plan, record: EngineRecord | None
) -> Dump:
    """Create the output folder, or check that it is an earlier attempt at the same export."""
    settings = _export_settings(config, source.settings)
    _check_states_exist(source, settings, record.norm if record else None)
    root = config.output_dir.absolute()
    _check_folder(root, source.root)
    if not DumpSettings.exist_in(root):
        probe_file_system(root)
        if has_states(root):
            require_vouched(root, DumpSettings.file_name, settings, record)
    settings.claim(root)
    remove_dead_temps(root)
    plan.copy_to(root)
    if record:
        if has_states(root) and not EngineRecord.load(root):
            require_vouched(root, record.file_name, settings, record)
        record.claim(root)
    for engine in logged_engines(source.root).values():
        log_engine(root, engine)
    earlier = Origin.load(source.root)
    dtypes = [*(earlier.earlier_dtypes if earlier else []), source.settings.dtype]
    Origin(source=printable(str(source.root)), earlier_dtypes=dtypes).claim(root)
    return Dump(root)


def _export_settings(config: ExportConfig, source: DumpSettings) -> DumpSettings:
    format = FORMATS[config.format]
    layers = source.layers if format.holds_layers else ()
    if config.layers is not None:
        layers = resolve_layers(config.layers, source.num_layers)
    if lacking := [layer for layer in layers if layer not in source.layers]:
        held = ",".join(map(str, source.layers)) or "none"
        raise UsageError(
            f"--layers {config.layers}: the dump has no layer {lacking[0]} (it has {held}). "
            "Keep a subset, or dump again"
        )
    final_state = source.final_state and not config.no_final_state
    if not layers and not final_state:
        raise UsageError("nothing is left to export: keep some --layers or the final state")
    dtype = config.dtype or (source.dtype if format.takes(source.spec.codec) else "bf16")
    spec = StateSpec(layers, final_state, dtype, source.hidden_size)
    return source.model_copy(update=asdict(spec) | {"format": format.resolve(spec).name})


def _check_states_exist(source: Dump, wanted: DumpSettings, norm: FinalNorm | None) -> None:
    held = set(stored_slots(source.settings, norm is not None))
    if norm and PRE in held:
        held.add(POST)
    if not norm and wanted.trainer_applies_norm:
        log(f"warning: no plain norm fitted the last state, yet {wanted.format} will apply one.")
    if lacking := sorted(set(stored_slots(wanted, norm is not None)) - held):
        raise UsageError(
            f"{wanted.format} needs {slot_label(lacking[0])}, which cannot be derived from the "
            f"{source.settings.format} files in {source.root}. Export from shards, or dump again "
            f"with --format {wanted.format}"
        )


def _check_folder(root: Path, source_root: Path) -> None:
    """Trainers search their folder at any depth, so whatever else is in it gets trained on."""
    ours, theirs = root.resolve(), source_root.resolve()
    if ours.is_relative_to(theirs) or theirs.is_relative_to(ours):
        raise UsageError(f"{root} overlaps the dump {source_root}: use another --output-dir")
    require_dump_or_empty(root)
