"""Sets up an export's folder as a dump: its settings, its plan and its engine record."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from hsdump.common.commit import remove_dead_temps
from hsdump.common.errors import UsageError
from hsdump.common.layers import resolve_layers
from hsdump.common.terminal import printable
from hsdump.dataset.states import readable_slots
from hsdump.dataset.teacher.weight_files import UnreadableWeightsError
from hsdump.store.containers.probe import probe_file_system
from hsdump.store.dump.engine_record import EngineRecord, log_engine, logged_engines
from hsdump.store.dump.folder import Dump
from hsdump.store.dump.image_setup import ImageSetup
from hsdump.store.dump.ownership import has_states, is_view, require_dump_or_empty, require_vouched
from hsdump.store.dump.settings import DUMP_VERSION, DumpSettings, ExportRecord
from hsdump.store.formats import FORMATS
from hsdump.store.states.layout import StateSpec, slot_label
from hsdump.store.states.norm import FinalNorm
from hsdump.store.states.windows import smallest_window
from hsdump.training.description import stored_slots
from hsdump.training.export.options import ExportConfig
from hsdump.training.export.view_plan import ExportSource, write_view_plan
from hsdump.training.teacher.stock import find_flaw


def create_export(config: ExportConfig, sources: Sequence[ExportSource], *, whole: bool) -> Dump:
    """Create the output folder, or check that it is an earlier attempt at the same export."""
    dumps, origin = [source.member.dump for source in sources], config.dump.absolute()
    record = next(source.record for source in sources if source.record)
    images = next(filter(None, (source.survey.plan.images for source in sources)), None)
    settings = _export_settings(config, _joint_settings([dump.settings for dump in dumps], images))
    _check_states_exist(dumps, settings, record.norm)
    _check_teacher(origin, settings, record)
    root = config.output_dir.absolute()
    _check_folder(root, [origin, *(dump.root for dump in dumps)])
    if not DumpSettings.exist_in(root):
        probe_file_system(root)
        if has_states(root):
            require_vouched(root, DumpSettings.file_name, settings, record)
    settings.claim(root)
    remove_dead_temps(root)
    if whole:
        sources[0].survey.plan.copy_to(root)
    else:
        write_view_plan(root, sources, settings)
    if has_states(root) and not EngineRecord.load(root):
        require_vouched(root, record.file_name, settings, record)
    record.claim(root)
    for engine in (each for dump in dumps for each in logged_engines(dump.root).values()):
        log_engine(root, engine)
    histories = dict.fromkeys(map(_dtypes_so_far, dumps))
    dtypes = [dtype for history in histories for dtype in history]
    ExportRecord(source=printable(str(origin)), earlier_dtypes=dtypes).claim(root)
    dump = Dump(root)
    dump.hide_removed()
    return dump


def _dtypes_so_far(dump: Dump) -> tuple[str, ...]:
    """Return every dtype that the states have been stored in, oldest first."""
    earlier = ExportRecord.load(dump.root)
    return *(earlier.earlier_dtypes if earlier else []), dump.settings.dtype


def _joint_settings(every: Sequence[DumpSettings], images: ImageSetup | None) -> DumpSettings:
    """Return the first dump's settings, widened to fit the conversations of all dumps."""
    dtypes = {settings.dtype for settings in every}
    joint = {
        "dtype": dtypes.pop() if len(dtypes) == 1 else "bf16",
        "window": smallest_window(settings.window for settings in every),
        "max_seq_len": max(settings.max_seq_len for settings in every),
        # Dumps with images agree on these arguments, and in text-only dumps they had no effect.
        "mm_processor_kwargs": images.kwargs if images else every[0].mm_processor_kwargs,
    }
    return every[0].model_copy(update=joint)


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
    default_dtype = source.dtype if format.takes(source.spec.codec) else "bf16"
    dtype, window = config.dtype or default_dtype, config.window or source.window
    if window != smallest_window([window, source.window]):
        raise UsageError(
            f"--window {window}: {config.dump} holds only windows of {source.window:,}. Use a "
            "smaller one, or dump again"
        )
    spec = StateSpec(layers, final_state, dtype, source.hidden_size, window)
    resolved = format.resolve(spec)
    own = {"format": resolved.name, "format_version": DUMP_VERSION}
    return source.model_copy(update=asdict(spec) | own)


def _check_states_exist(
    dumps: Sequence[Dump], wanted: DumpSettings, norm: FinalNorm | None
) -> None:
    needed = set(stored_slots(wanted, norm is not None))
    for dump in dumps:
        if lacking := sorted(needed - readable_slots(dump)):
            raise UsageError(
                f"{wanted.format} needs {slot_label(lacking[0])}, which cannot be derived from the "
                f"{dump.settings.format} files in {dump.root}. Export from shards, or dump again "
                f"with --format {wanted.format}"
            )


def _check_teacher(origin: Path, wanted: DumpSettings, record: EngineRecord) -> None:
    try:
        flaw = find_flaw(wanted, record)
    except UnreadableWeightsError:  # an export needs no model
        return
    if flaw and not flaw.has_folder:
        raise UsageError(
            f"a trainer that reads {wanted.format} files would {flaw.what}. Train on the dump "
            f"itself: hsdump train TRAINER {shlex.quote(str(origin))}"
        )


def _check_folder(root: Path, source_roots: Sequence[Path]) -> None:
    """Refuse a folder that holds other files: trainers load whatever they find, at any depth."""
    for source_root in source_roots:
        ours, theirs = root.resolve(), source_root.resolve()
        if ours.is_relative_to(theirs) or theirs.is_relative_to(ours):
            kind = "view" if is_view(theirs) else "dump"
            raise UsageError(f"{root} overlaps the {kind} {source_root}: use another --output-dir")
    require_dump_or_empty(root)
