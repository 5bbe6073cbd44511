"""`hsdump.verify`: every check of a dump, or of a folder that another tool wrote."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from hsdump.common.errors import DamagedError, OutageError, UsageError
from hsdump.common.model_facts import read_model_facts
from hsdump.common.options import ModelOptions
from hsdump.common.outages import is_folder
from hsdump.common.terminal import log
from hsdump.common.weights import same_weights, weights_revision
from hsdump.dataset.dump_source import DumpSource
from hsdump.dataset.folder_source import FolderSource
from hsdump.dataset.verify.dump_check import check_dump
from hsdump.dataset.verify.folder_check import check_folder
from hsdump.dataset.verify.options import VerifyOptions
from hsdump.dataset.verify.reference_check import Source, check_reference
from hsdump.dataset.verify.result import VerifyResult
from hsdump.dataset.verify.teacher_check import check_teacher
from hsdump.store.dump.ownership import is_dump, is_view, refuse_holdout
from hsdump.store.dump.settings import DumpSettings
from hsdump.store.dump.view import Member, members_of


def verify(folder: str | os.PathLike[str], **flags: Any) -> VerifyResult:
    """Check a dump or a view. Takes the flags of `hsdump verify`, with underscores.

    What is wrong with the dump is returned in `.faults`. Only a wrong call raises.
    """
    options, result = VerifyOptions(folder=Path(folder), **flags), VerifyResult()
    try:
        if DumpSettings.exist_in(options.folder) or is_view(options.folder):
            _verify_members(members_of(options.folder), options, result)
        elif is_dump(options.folder):
            raise DamagedError(
                f"{options.folder} has lost its dump.json: restore it from a copy, or run the "
                "command that made the dump"
            )
        else:
            refuse_holdout(options.folder)
            _verify_folder(options, result)
    except (DamagedError, OutageError) as error:
        result.faults.append(str(error))
    result.faults = list(dict.fromkeys(result.faults))  # several checks can meet one damaged file
    return result


def _verify_members(members: list[Member], options: VerifyOptions, result: VerifyResult) -> None:
    for dump in (member.dump for member in members):
        if options.layers or not dump.settings.format.startswith(options.format or ""):
            raise UsageError(
                f"{dump.root} records its own format and layers: drop --format and --layers"
            )
    for member in members:
        own = VerifyResult()
        try:
            check_dump(member, options, own)
            if options.reference or options.teacher:
                recorded = _with_recorded_model(options, member.dump.settings)
                _check_states(_source_of(member), recorded, own)
        except (DamagedError, OutageError) as error:  # the other dumps can still be checked
            own.faults.append(str(error))
        result.add(own)


def _source_of(member: Member) -> DumpSource:
    """Open the member's conversations that are dumped."""
    whole = DumpSource(member.dump.root)
    if member.indexes is None:
        return whole
    return DumpSource(member.dump.root, only=[np.intersect1d(whole.indexes[0], member.indexes)])


def _verify_folder(options: VerifyOptions, result: VerifyResult) -> None:
    hidden_size = None
    if options.model:
        hidden_size = read_model_facts(options.part(ModelOptions)).hidden_size
    source = FolderSource(options.folder, options.format, hidden_size)
    if (options.reference or options.teacher) and not options.model:
        asked = "--reference" if options.reference else "--teacher"
        raise UsageError(f"{source.root} does not record its model: {asked} needs --model")
    log(f"{source.root} has no dump.json: reading it as {source.files.format.name}.")
    if not source.files.has_index:
        log("That format has no index, so a missing file cannot be noticed.")
    if not options.sample_only:
        check_folder(source, options, result)
    _check_states(source, options, result)


def _check_states(source: Source, options: VerifyOptions, result: VerifyResult) -> None:
    if options.teacher:
        check_teacher(source, options, result)
    if options.reference:
        check_reference(source, options, result)


def _with_recorded_model(options: VerifyOptions, settings: DumpSettings) -> VerifyOptions:
    model, revision = options.model or settings.model, options.revision
    recorded = settings.revision
    if is_folder(model):
        fingerprints = [recorded or "", weights_revision(model) or ""]
        if all(f.startswith("files:") for f in fingerprints) and not same_weights(*fingerprints):
            log(f"warning: the files in {model} are not those that made this dump")
    elif model == settings.model and recorded and not recorded.startswith("files:"):
        revision = revision or recorded
    adapter = options.lora_path or settings.lora_path
    return options.model_copy(update={"model": model, "revision": revision, "lora_path": adapter})
