"""`hsdump.verify`: every check of a dump, or of a folder that another tool wrote."""

import os
from pathlib import Path
from typing import Any

from hsdump.core.errors import DamagedError, UsageError
from hsdump.core.model_facts import read_model_facts
from hsdump.core.options import ModelOptions
from hsdump.core.terminal import log
from hsdump.core.weights import weights_revision
from hsdump.dump.folder import Dump
from hsdump.dump.settings import FILE_NAME, DumpSettings
from hsdump.reading.dump_source import DumpSource
from hsdump.reading.folder_source import FolderSource
from hsdump.verification.dump_check import check_dump
from hsdump.verification.folder_check import check_folder
from hsdump.verification.options import VerifyOptions
from hsdump.verification.reference_check import check_reference
from hsdump.verification.result import VerifyResult


def verify(folder: str | os.PathLike[str], **flags: Any) -> VerifyResult:
    """Check a dump. Takes the flags of `hsdump verify`, with underscores.

    What is wrong with the dump is returned in `.faults`. Only a wrong call raises.
    """
    options, result = VerifyOptions(folder=Path(folder), **flags), VerifyResult()
    try:
        if (options.folder / FILE_NAME).exists():
            _verify_dump(options, result)
        else:
            _verify_folder(options, result)
    except DamagedError as error:
        result.faults.append(str(error))
    result.faults = list(dict.fromkeys(result.faults))  # several checks can meet one damaged file
    return result


def _verify_dump(options: VerifyOptions, result: VerifyResult) -> None:
    dump = Dump(options.folder)
    if options.layers or not dump.settings.format.startswith(options.format or ""):
        raise UsageError(
            f"{dump.root} records its own format and layers: drop --format and --layers"
        )
    check_dump(dump, options, result)
    if options.reference:
        check_reference(DumpSource(dump.root), _with_recorded_model(options, dump.settings), result)


def _verify_folder(options: VerifyOptions, result: VerifyResult) -> None:
    if options.format == "shards":
        raise UsageError(f"{options.folder} is not a dump of shards: it has no {FILE_NAME}")
    hidden_size = None
    if options.model:
        model = ModelOptions(**options.model_dump(include=set(ModelOptions.model_fields)))
        hidden_size = read_model_facts(model).hidden_size
    source = FolderSource(options.folder, options.format, hidden_size)
    if options.reference and not options.model:
        raise UsageError(f"{source.root} does not record its model: --reference needs --model")
    log(f"{source.root} has no {FILE_NAME}: reading it as {source.format}.")
    if source.format != "speculators":
        log("That format has no index, so a missing file cannot be noticed.")
    if not options.sample_only:
        check_folder(source, options, result)
    if options.reference:
        check_reference(source, options, result)


def _with_recorded_model(options: VerifyOptions, settings: DumpSettings) -> VerifyOptions:
    model, revision = options.model or settings.model, options.revision
    recorded = settings.revision
    if os.path.isdir(model):
        fingerprints = [recorded or "", weights_revision(model) or ""]
        if all(f.startswith("files:") for f in fingerprints) and len(set(fingerprints)) > 1:
            log(f"warning: the files in {model} are not those that made this dump")
    elif model == settings.model and recorded and not recorded.startswith("files:"):
        revision = revision or recorded
    adapter = options.lora_path or settings.lora_path
    return options.model_copy(update={"model": model, "revision": revision, "lora_path": adapter})
