"""`hsdump batch`: answering an OpenAI or a Dynamo batch file. Its first row tells which."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import xxhash
from prometheus_client import Metric
from prometheus_client.parser import text_string_to_metric_families

from hsdump.common.commit import storage_errors
from hsdump.common.errors import UsageError
from hsdump.common.tasks import run_to_end
from hsdump.common.terminal import log
from hsdump.jobs.generate import transfer
from hsdump.jobs.generate.batch_file import inspect_batch
from hsdump.jobs.generate.config import BatchConfig
from hsdump.jobs.generate.dynamo_job import DynamoAnswerer
from hsdump.jobs.generate.endpoint import served_model
from hsdump.jobs.generate.migration import free_backup_path, journal_path
from hsdump.jobs.generate.openai_job import OpenAIAnswerer
from hsdump.jobs.generate.output import errors_path, require_other_files
from hsdump.jobs.generate.plan import open_job
from hsdump.jobs.generate.progress import GenerationSummary
from hsdump.jobs.generate.reply_stage import ReplyStage
from hsdump.jobs.launchers.launch import launch
from hsdump.jobs.prometheus import gauge, gauges, serving_metrics
from hsdump.prepare.rows.sources import Source, file_source
from hsdump.store.replies.folder import folder_of


def batch(config: BatchConfig) -> GenerationSummary:
    """Answer each row of a batch file exactly once, however often this is stopped and rerun."""
    if not transfer.is_url(config.input_file):
        return _run_file(config, file_source(os.path.expanduser(config.input_file)))
    if config.output_file is None:
        raise UsageError("--output-file is required when the input is a URL")
    folder = _staging_folder(config)
    with tempfile.NamedTemporaryFile(dir=folder, prefix="tmp_batch_input_") as file:
        run_to_end(transfer.download(config.input_file, Path(file.name)))
        source = file_source(file.name)
        return _run_file(config, replace(source, name=transfer.redacted(config.input_file)))


def _run_file(config: BatchConfig, source: Source) -> GenerationSummary:
    is_dynamo, digest = inspect_batch(source)
    if not is_dynamo and config.request_template:
        raise UsageError('--request-template is for {"text"} rows; these have their own bodies')
    if not is_dynamo and config.output_file is None:
        raise UsageError("--output-file is required for an OpenAI batch file")
    target = config.output_file or str(Path(source.name).with_name("output.jsonl"))
    output = Path(target).expanduser()
    if transfer.is_url(target):
        # A rerun must find the staged output again, even with a newly signed URL.
        key = xxhash.xxh3_64_hexdigest(transfer.redacted(target).encode(), seed=digest)
        output = _staging_folder(config) / f"tmp_batch_output_{key}.jsonl"
    make = partial(DynamoAnswerer if is_dynamo else OpenAIAnswerer, config, served_model(config))
    require_other_files([source], output)
    if not config.overwrite:
        _back_up_foreign_output(output)
    answerer, folder = open_job(make, [source], output, overwrite=config.overwrite)
    stage = ReplyStage(answerer, folder, folder.units)
    collect, remedy = partial(_collect, stage), "choose another --port"
    metrics = serving_metrics(collect, config.host, config.port, remedy)
    with metrics if config.enable_metrics else contextlib.nullcontext():
        launch(stage)
    summary = stage.finish()
    if transfer.is_url(target) and not summary.pending:
        run_to_end(transfer.upload(output, target))
        log(f"Uploaded {summary.done:,} rows to {transfer.redacted(target)}.")
        if not summary.failed:  # else a rerun has rows to try again
            for path in (output, errors_path(output)):
                path.unlink(missing_ok=True)
            shutil.rmtree(folder.root)
    return summary


def _collect(stage: ReplyStage) -> Iterator[Metric]:
    before, progress = stage.before, stage.progress
    done, pending = before.final + progress.finished, before.rows - progress.position
    rows = {"done": done, "failed": before.rows - done - pending, "pending": pending}
    yield gauges("batch_rows", "Input rows by status.", "status", rows)
    yield gauge("batch_output_tokens", "Tokens saved in this run.", progress.tokens)
    if len(stage.endpoints) == 1:  # several would repeat each other's series
        yield from text_string_to_metric_families(stage.endpoints[0].window.metrics)


def _back_up_foreign_output(output: Path) -> None:
    """Rename an output that no job has written. vLLM's and Dynamo's tools would overwrite it."""
    has_record = folder_of(output).exists() or journal_path(output).exists()
    if output.is_file() and output.stat().st_size and not has_record:
        with storage_errors(output):
            kept = output.rename(free_backup_path(output))
        log(f"{output} has no record to resume; it is now {kept}.")


def _staging_folder(config: BatchConfig) -> Path:
    """Return the folder for URLs' files. Not /tmp: an output is large and must survive a reboot."""
    cache = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = config.output_tmp_dir or cache / "hsdump"
    with storage_errors(folder):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder
