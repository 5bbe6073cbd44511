"""The first stage of `run --regenerate`: `generate`, on the dump's own servers."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hsdump.common.commit import commit_bytes
from hsdump.common.errors import HsdumpError, UsageError
from hsdump.common.model_facts import read_model_facts
from hsdump.common.options import given_values
from hsdump.common.tasks import run_all
from hsdump.common.terminal import log
from hsdump.engines.selection import channel_of
from hsdump.engines.vllm.base import Server
from hsdump.engines.vllm.channel import ServerInfo
from hsdump.engines.vllm.engine import VllmEngine
from hsdump.jobs.generate.config import GenerateConfig
from hsdump.jobs.generate.generate import generate_on, generate_settings, input_sources
from hsdump.jobs.generate.journal import errors_path
from hsdump.jobs.job import Job
from hsdump.prepare.rows.options import InputOptions, RowOptions
from hsdump.prepare.rows.sources import Source
from hsdump.store.dump.names import REGENERATED, REGENERATED_RECEIPT


async def regenerate(job: Job, servers: Sequence[Server]) -> Job:
    """Write or resume the regenerated file. Once it is complete, return the job that dumps it."""
    config = _generate_config(job)
    sources = input_sources(config)
    if not _is_complete(job.root, config, sources):
        # Check that each server can dump, before hours go into generating.
        channels = job.worker.engines.channel
        proves = not job.worker.engines.proofs.skip_proofs
        engines = (
            VllmEngine(s, channel_of(s, channels), _require_every_block, proves=proves)
            for s in servers
        )
        await run_all(engine.start() for engine in engines)
        summary = await generate_on(config, sources, servers)
        if summary.exit_status(strict=config.strict):
            why = "" if summary.pending else f" (see {errors_path(config.output_file)})"
            raise HsdumpError(
                f"{summary.done:,} of {summary.rows:,} rows are regenerated{why}, and the dump "
                "waits for the rest. The same command carries on from here"
            )
        marker = _completion_marker(config, sources)
        commit_bytes(job.root, job.root / REGENERATED_RECEIPT, marker, replace=True)
        log(f"Regenerated {summary.done:,} of {summary.rows:,} rows into {config.output_file}.")
    # The user's input flags described the original rows, not the regenerated file.
    inputs = InputOptions(input_file=[str(config.output_file)])
    rows = RowOptions(strict=config.strict)
    return replace(job, planning=replace(job.planning, inputs=inputs, rows=rows))


def _require_every_block(info: ServerInfo) -> None:
    if info.skips_blocks:
        raise UsageError("--regenerate needs a server that was started without --no-final-state")


def _generate_config(job: Job) -> GenerateConfig:
    # Pass the limit on: the server's context is one token longer than the dump accepts.
    longest = read_model_facts(job.planning.model).longest(job.planning.tokens.max_seq_len)
    own = {"max_seq_len": longest, "output_file": job.root / REGENERATED}
    return GenerateConfig.pick(given_values(job) | own)


def _is_complete(root: Path, config: GenerateConfig, sources: Sequence[Source]) -> bool:
    """Whether this input was regenerated to its end with these settings."""
    with contextlib.suppress(FileNotFoundError):
        return (root / REGENERATED_RECEIPT).read_bytes() == _completion_marker(config, sources)
    return False


def _completion_marker(config: GenerateConfig, sources: Sequence[Source]) -> bytes:
    facts = generate_settings(config) | config.model_dump(include={"model", "lora", "limit"})
    facts["sources"] = [source.fingerprint for source in sources]
    facts["bytes"] = config.output_file.stat().st_size
    return json.dumps(facts, sort_keys=True).encode()
