"""The first stage of `--regenerate`: `generate`, into the dump's folder."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from hsdump.common.commit import make_file
from hsdump.common.errors import HsdumpError, OutageError, UsageError
from hsdump.common.model_facts import ModelFacts, read_model_facts
from hsdump.common.options import given_values
from hsdump.common.tasks import run_all, run_to_end
from hsdump.common.weights import hashes_of, keep_hashes, recall_hashes
from hsdump.engines.options import EngineSettings
from hsdump.engines.selection import channel_of
from hsdump.engines.vllm.channel import ServerInfo
from hsdump.engines.vllm.engine import VllmEngine
from hsdump.engines.vllm.length import fits_itself
from hsdump.engines.vllm.owned import open_servers
from hsdump.jobs.activity import REGENERATE, StageCost, recent_reports
from hsdump.jobs.generate.config import GenerateConfig
from hsdump.jobs.generate.generate import GenerateStage, input_sources
from hsdump.jobs.generate.output import write_output
from hsdump.jobs.job import Job
from hsdump.jobs.launchers.launch import launch
from hsdump.jobs.launchers.options import LauncherOptions
from hsdump.jobs.stage import portable_values
from hsdump.prepare.plan.losses import require_little_lost
from hsdump.prepare.plan.planner import claim_folder
from hsdump.store.dump.command import absolute_input
from hsdump.store.dump.names import REGENERATED
from hsdump.store.dump.ownership import STALE_SECONDS, has_states
from hsdump.store.dump.settings import DumpSettings
from hsdump.store.replies.folder import ReplyFolder, folder_of
from hsdump.store.replies.records import AFRESH, ReplyRecord

WAIT_SECONDS = 1, 30  # between looks at the other shares: a tenth of the wait, within these limits


def open_regeneration(job: Job) -> GenerateStage:
    """Check the settings of both stages, and plan the first. No engine starts."""
    recall_hashes(job.root)
    settings = claim_folder(replace(job.dump_planning, inputs=job.planning.inputs))
    output = job.root / REGENERATED
    facts = read_model_facts(job.planning.model)
    longest = facts.longest(settings.max_seq_len)
    own: dict[str, Any] = {"max_seq_len": longest, "output_file": output}
    own |= {"template_date": settings.template_date, "keep_removed": False}
    if not job.worker.engines.servers.base_url:
        flags = [*job.worker.engines.servers.vllm_flags, *job.rewrite.regenerate_flags]
        own["vllm_args"] = ["--max-model-len", _context(facts, settings.max_seq_len), *flags]
    config = GenerateConfig.pick(given_values(job) | own)
    record = ReplyRecord.load(folder_of(output))
    if record:
        make_file(output)  # if it was removed, it is written again, and not begun anew
    sources = input_sources(config) if config.input_file or not record else []
    try:
        stage = GenerateStage.open(config, sources, job.root.absolute())
    except UsageError as error:
        raise UsageError(str(error).replace(AFRESH, "or use another --output-dir")) from None
    keep_hashes(job.root, hashes_of(config.model, config.lora_path))
    job.remember()
    if not (stage.before.lines or has_states(job.root)):  # a job that has begun goes on
        require_little_lost(stage.folder.plan.losses, config.dismiss)
    return stage


def _context(facts: ModelFacts, limit: int) -> str:
    return "auto" if fits_itself(facts, limit) else str(facts.longest(limit))


def regenerate(job: Job, launcher: LauncherOptions) -> dict[str, StageCost]:
    """Do this process's share, and return its cost once no row is pending in any share."""
    stage = job.patience.call(lambda: open_regeneration(job))
    if stage.units and job.dump_worker.engines.servers.base_url:
        run_to_end(_check_servers(job.dump_worker.engines))
    stopped = launch(stage, launcher)
    with stage.reporting():  # or every waiting worker would write the output too
        summary = stage.finish()
    if stopped or summary.pending:
        raise HsdumpError(
            f"{summary.done:,} of {summary.rows:,} rows are regenerated, and the dump waits for "
            "the rest. The same command carries on from here"
        )
    began_at = time.monotonic()
    while not stage.driver.past_deadline and job.patience.call(lambda: _waits_for_others(job)):
        time.sleep(min(max((time.monotonic() - began_at) / 10, WAIT_SECONDS[0]), WAIT_SECONDS[1]))
    job.patience.call(lambda: require_regenerated(job.root))
    return stage.progress.costs()


def _waits_for_others(job: Job) -> bool:
    """A worker that has fallen silent is waited for as long as it would wait out an outage."""
    reports = recent_reports(job.root, max(job.worker.engines.servers.timeout, STALE_SECONDS))
    return not is_regenerated(job.root) and any(each.stage == REGENERATE for each in reports)


def is_regenerated(root: Path) -> bool:
    return ReplyFolder(root / REGENERATED).counts_if_written() is not None


def require_regenerated(root: Path) -> None:
    """Raises OutageError if another worker has replaced the output meanwhile: call it again."""
    output = root / REGENERATED
    write_output(output, None, is_ordered=False)
    if is_regenerated(root):
        return
    if not ReplyFolder(output).has_pending():
        raise OutageError(f"cannot use {output} just now (another worker is writing it)")
    raise HsdumpError(
        "other shares have rows left to regenerate, and none is at work. Run them, and then "
        "the same command, which dumps this share"
    )


def portable_job(job: Job) -> dict[str, Any]:
    """Return the settings with which another node can plan and dump the replies."""
    values = portable_values(given_values(job), DumpSettings.of(job.root).revision)
    return values | {"input_file": list(map(absolute_input, values["input_file"]))}


async def _check_servers(engines: EngineSettings) -> None:
    """Check that the user's servers can do both stages, before hours go into the first."""

    def require_every_block(info: ServerInfo) -> None:
        if info.skips_blocks:
            raise UsageError("--regenerate needs a server that runs without --no-final-state")

    proves = not engines.proofs.skip_proofs
    async with open_servers(engines.servers, list) as servers:
        channels = {server: channel_of(server, engines.channel) for server in servers}
        await run_all(
            VllmEngine(server, channel, require_every_block, proves=proves).start()
            for server, channel in channels.items()
        )
