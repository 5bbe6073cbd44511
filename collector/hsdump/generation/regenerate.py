"""The first stage of `run --regenerate`: `generate`, on the dump's own servers."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path

from hsdump.config import RunConfig
from hsdump.core.errors import HsdumpError
from hsdump.core.model_facts import read_model_facts
from hsdump.core.terminal import log
from hsdump.files.commit import commit_bytes
from hsdump.generation.config import GenerateConfig
from hsdump.generation.generate import generate_on, generate_settings, input_sources
from hsdump.generation.journal import errors_path
from hsdump.inputs.options import InputOptions
from hsdump.inputs.sources import Source
from hsdump.servers.owned import RunningServer

FILE_NAME = "regenerated.jsonl"
_RECEIPT = ".regenerated.done"


def is_complete(config: RunConfig) -> bool:
    """Whether this input was regenerated to its end with these settings. Needs no server."""
    with contextlib.suppress(FileNotFoundError):
        stored = (config.output_dir / _RECEIPT).read_bytes()
        own = _generate_config(config)
        return stored == _receipt(own, input_sources(own))
    return False


async def regenerate(config: RunConfig, servers: Sequence[RunningServer]) -> Path:
    """Write or resume the regenerated file, and return it once it is complete."""
    own = _generate_config(config)
    if is_complete(config):
        return own.output_file
    sources = input_sources(own)
    try:
        for server in servers:
            server.client.timeout = own.timeout
        summary = await generate_on(own, sources, servers)
    finally:
        for server in servers:
            server.client.timeout = config.timeout
    if summary.exit_status(strict=config.strict):
        why = "" if summary.pending else f" (see {errors_path(own.output_file)})"
        raise HsdumpError(
            f"{summary.done:,} of {summary.rows:,} rows are regenerated{why}, and the dump waits "
            "for the rest. The same command carries on from here"
        )
    commit_bytes(
        config.output_dir, config.output_dir / _RECEIPT, _receipt(own, sources), replace=True
    )
    log(f"Regenerated {summary.done:,} of {summary.rows:,} rows into {own.output_file}.")
    return own.output_file


def dump_config(config: RunConfig) -> RunConfig:
    """The settings of the second stage: the flags about the input were for the first."""
    reset = {name: None for name in InputOptions.model_fields} | {"limit": None}
    return config.model_copy(update=reset | {"input_file": [str(config.output_dir / FILE_NAME)]})


def _generate_config(config: RunConfig) -> GenerateConfig:
    shared = GenerateConfig.model_fields.keys() & config.model_fields_set
    values = {name: getattr(config, name) for name in shared}
    # The dump's server has room for one token more than the dump can take.
    positions = read_model_facts(config).max_positions
    values["max_seq_len"] = min(config.max_seq_len, positions or config.max_seq_len)
    return GenerateConfig(**values, output_file=config.output_dir / FILE_NAME)


def _receipt(config: GenerateConfig, sources: Sequence[Source]) -> bytes:
    facts = generate_settings(config) | config.model_dump(include={"model", "lora", "limit"})
    facts["sources"] = [source.fingerprint for source in sources]
    facts["bytes"] = config.output_file.stat().st_size
    return json.dumps(facts, sort_keys=True).encode()
