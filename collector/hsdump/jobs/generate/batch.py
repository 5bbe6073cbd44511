"""`hsdump batch`: answering an OpenAI or a Dynamo batch file. Its first row tells which."""

import contextlib
import os
import tempfile
from dataclasses import replace
from pathlib import Path

import xxhash

from hsdump.common.commit import storage_errors
from hsdump.common.errors import UsageError
from hsdump.common.tasks import interruptible, run_to_end
from hsdump.common.terminal import log
from hsdump.jobs.generate import transfer
from hsdump.jobs.generate.batch_file import BatchJob, inspect_batch
from hsdump.jobs.generate.config import BatchConfig
from hsdump.jobs.generate.dynamo_job import DynamoJob
from hsdump.jobs.generate.endpoint import job_servers, served_model
from hsdump.jobs.generate.journal import errors_path, free_backup_path, journal_path
from hsdump.jobs.generate.metrics import serving_batch_metrics
from hsdump.jobs.generate.openai_job import OpenAIJob
from hsdump.jobs.generate.progress import GenerationSummary
from hsdump.prepare.rows.sources import Source, file_source


def batch(config: BatchConfig) -> GenerationSummary:
    """Answer each row of a batch file exactly once, however often this is stopped and rerun."""
    return run_to_end(_batch(config))


async def _batch(config: BatchConfig) -> GenerationSummary:
    if not transfer.is_url(config.input_file):
        return await _run_file(config, file_source(os.path.expanduser(config.input_file)))
    if config.output_file is None:
        raise UsageError("--output-file is required when the input is a URL")
    with tempfile.NamedTemporaryFile(
        dir=_staging_folder(config), prefix="tmp_batch_input_"
    ) as file:
        await transfer.download(config.input_file, Path(file.name))
        source = file_source(file.name)
        return await _run_file(config, replace(source, name=transfer.redacted(config.input_file)))


async def _run_file(config: BatchConfig, source: Source) -> GenerationSummary:
    with interruptible():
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
    async with job_servers(config) as servers:
        model = await served_model(config, servers)
        job: BatchJob
        if is_dynamo:
            job = DynamoJob(config, source, output, model)
        else:
            job = OpenAIJob(config, source, output)
        if not config.overwrite:
            _back_up_foreign_output(output)
        metrics = serving_batch_metrics(job, config.host, config.port)
        with metrics if config.enable_metrics else contextlib.nullcontext():
            summary = await job.run(servers, model)
    if transfer.is_url(target) and not summary.pending:
        await transfer.upload(output, target)
        log(f"Uploaded {summary.done:,} rows to {transfer.redacted(target)}.")
        if not summary.failed:  # else a rerun has rows to try again
            for path in (output, journal_path(output), errors_path(output)):
                path.unlink(missing_ok=True)
    return summary


def _back_up_foreign_output(output: Path) -> None:
    """Rename an output that has no journal. vLLM's and Dynamo's tools would overwrite it."""
    if output.is_file() and output.stat().st_size and not journal_path(output).exists():
        with storage_errors(output):
            kept = output.rename(free_backup_path(output))
        log(f"{output} has no journal to resume; it is now {kept}.")


def _staging_folder(config: BatchConfig) -> Path:
    """Return the folder for URLs' files. Not /tmp: an output is large and must survive a reboot."""
    cache = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = config.output_tmp_dir or cache / "hsdump"
    with storage_errors(folder):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder
