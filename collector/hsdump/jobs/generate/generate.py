"""`hsdump generate`: rewriting conversations with the model's own replies and their tokens."""

import dataclasses
import itertools
from collections.abc import Generator, Iterator, Sequence
from functools import partial
from typing import Any

from hsdump.common.tasks import run_all, run_to_end
from hsdump.common.terminal import log
from hsdump.engines.vllm.base import Server
from hsdump.engines.vllm.client import RefusedError
from hsdump.jobs.generate.config import GenerateConfig
from hsdump.jobs.generate.endpoint import (
    Endpoint,
    job_servers,
    model_options,
    served_model,
)
from hsdump.jobs.generate.forced import FORCING_COLUMNS, Complete, read_forcing
from hsdump.jobs.generate.job import ERRORS_SHOWN, GenerationJob, is_own_output
from hsdump.jobs.generate.progress import GenerationSummary
from hsdump.jobs.generate.prompts import Prompter, prompt_settings
from hsdump.jobs.generate.rewrite import Rewriter, TurnGroup
from hsdump.jobs.generate.rows import Outcome, Row
from hsdump.prepare.rows.columns import require_columns
from hsdump.prepare.rows.conversation import Chat, RowError, Text, Tokens
from hsdump.prepare.rows.ids import Ids, content_hash, content_id, database
from hsdump.prepare.rows.rows import parse_row, row_id
from hsdump.prepare.rows.sources import Source, find_sources
from hsdump.prepare.rows.train_flags import is_about_the_mask
from hsdump.store.dump.notes import is_dismissed, meaning, remedy, subject

# Each further request of a sample adds this to the seed, so that it draws new random numbers.
_SEED_STRIDE = 2**40


def generate(config: GenerateConfig) -> GenerationSummary:
    """Rewrite the assistant turns of the input into `output_file`, or resume doing so."""
    sources = input_sources(config)

    async def run() -> GenerationSummary:
        async with job_servers(config) as servers:
            return await generate_on(config, sources, servers)

    return run_to_end(run())


def input_sources(config: GenerateConfig) -> list[Source]:
    """Return the input files, without the job's own output if that lies in an input folder."""
    sources = find_sources(config)
    others = [
        source
        for source in sources
        if source.name in config.input_file or not is_own_output(source, config.output_file)
    ]
    return others or sources


async def generate_on(
    config: GenerateConfig, sources: Sequence[Source], servers: Sequence[Server]
) -> GenerationSummary:
    model = await served_model(config, servers)
    return await _GenerateJob(config, sources, model).run(servers, model)


def generate_settings(config: GenerateConfig) -> dict[str, Any]:
    own = config.column_flags() | config.model_dump(include={"max_seq_len", "drop_unfinished"})
    del own["text_column"]  # it has no turn to rewrite
    return {"command": "generate"} | prompt_settings(config) | config.sampling_settings() | own


class _GenerateJob(GenerationJob):
    line_keys = ("id", "source_id", "index", "sample")

    def __init__(self, config: GenerateConfig, sources: Sequence[Source], model: str) -> None:
        super().__init__(config, sources, config.output_file)
        self._config, self._sampling = config, config.sampling()
        self._prompter = Prompter(model_options(config, model), config, thinking=config.thinking)
        self._reported: set[str] = set()  # notes
        self.ordered, self.limit, self.requests_per_row = config.keep_order, config.limit, config.n
        # Fewer under a deadline, since every row in flight is still finished after it.
        num_requests = 256 if config.deadline else 1024
        self.default_inflight = 256 if config.thinking else max(1, num_requests // config.n)

    def settings(self) -> dict[str, Any]:
        return generate_settings(self._config)

    def model_hashes(self) -> dict[str, str | None]:
        return self._prompter.hashes()

    def prepare(self) -> None:
        self._prompter.load()

    async def check(self, endpoint: Endpoint) -> None:
        await self._prompter.check(endpoint)

    def first_pass(self) -> Iterator[Row]:
        if not self._journal.num_done:  # a job that has begun goes on as it was
            require_columns(self.sources, self._config.named_columns)
        yield from super().first_pass()

    def rows(self) -> Generator[Row, None, None]:
        with database() as connection:
            ids = Ids(connection)
            for row in super().rows():
                try:
                    data = row.record.load()
                except RowError:
                    yield row
                    continue
                row.id = row_id(data, self._config)
                if not row.id:  # hash the whole row, since its forced content counts too
                    stem = content_id(content_hash(data))
                    row.id, _ = ids.take_numbered(stem, 0, row.index, first_number=2)
                elif ids.take(row.id, 0, row.index):
                    repeated = RowError("duplicate_id", "an earlier row has this id; rename one")
                    row.record = dataclasses.replace(row.record, payload=repeated)
                yield row

    async def answer(self, row: Row, endpoint: Endpoint) -> Outcome:
        config, data = self._config, row.record.load()
        conversation, forcing = self._conversation(data), read_forcing(data, self._prompter)
        self._report_unused(row, conversation.notes)
        context = min(endpoint.context, config.max_seq_len or endpoint.context)

        async def sample(number: int) -> list[TurnGroup]:
            complete = self._completer(endpoint, config.seed_for(row.index, number))
            rewriter = Rewriter(self._prompter, complete, context, config.max_tokens)
            if isinstance(conversation, Tokens):
                return await rewriter.tokens(conversation, forcing)
            return await rewriter.chat(conversation, forcing)

        try:
            samples = await run_all(map(sample, range(config.n)))
        except RefusedError as error:
            if error.status == 400:  # such as an id outside the vocabulary
                raise RowError("refused", str(error)) from None
            raise
        tools = conversation.tools if isinstance(conversation, Chat) else None
        return self._outcome(row, samples, {"tools": tools} if tools else {})

    def _conversation(self, data: dict[str, Any]) -> Chat | Tokens:
        """Parse a row, preferring messages to ids: only messages let the template delimit turns."""
        parse = partial(parse_row, data, self._config, need_answer=False)
        try:
            use_ids = self._config.input_ids_column is not None
            parsed = parse(native=self._prompter.native_names, use_ids=use_ids)
        except RowError as error:
            if error.reason != "empty":
                raise
            parsed = parse()
        assert not isinstance(parsed, Text)
        return parsed

    def _report_unused(self, row: Row, notes: Sequence[str]) -> None:
        """Warn once of each unused field, except mask fields: the output has its own mask."""
        for note in set(notes) - self._reported:
            if subject(note) in FORCING_COLUMNS or is_about_the_mask(subject(note)):
                continue
            if len(self._reported) < ERRORS_SHOWN and not is_dismissed(note, self._config.dismiss):
                self._reported.add(note)
                log(f"warning: {row.place}: {meaning(note)}. {remedy(note)}")

    def _completer(self, endpoint: Endpoint, seed: int | None) -> Complete:
        seeds = itertools.repeat(None) if seed is None else itertools.count(seed, _SEED_STRIDE)
        return lambda prompt, **fields: endpoint.complete(
            prompt, seed=next(seeds), **self._sampling, **fields
        )

    def _outcome(self, row: Row, samples: list[list[TurnGroup]], tools: dict[str, Any]) -> Outcome:
        outcome = Outcome([])
        unfinished = dropped = 0
        for number, groups in enumerate(samples):
            name = f"{row.id}:s{number}" if len(samples) > 1 else row.id
            for group in groups:
                outcome.samples += group.samples
                unfinished += not group.finished
                dropped += group.dropped_turns
                if group.finished or not self._config.drop_unfinished:
                    line_id = f"{name}:t{group.first_turn}" if len(groups) > 1 else name
                    origin = {"source_id": row.id, "index": row.index, "sample": number}
                    outcome.lines.append({"id": line_id} | origin | tools | _output_fields(group))
        written = len(outcome.lines)
        outcome.counts = {"written": written, "unfinished": unfinished, "dropped_turns": dropped}
        return outcome


def _output_fields(group: TurnGroup) -> dict[str, Any]:
    return {
        "messages": group.messages,
        "finished": group.finished,
        "finish_reasons": group.finish_reasons,
        "closed": [sample.closed for sample in group.samples],
        "tokens": [sample.tokens for sample in group.samples],
        "dropped_turns": group.dropped_turns,
        "forced_spans": group.forced_spans,
        "unfired_rules": group.unfired_rules,
        "input_ids": group.input_ids,
        "loss_mask": group.loss_mask,
    }
