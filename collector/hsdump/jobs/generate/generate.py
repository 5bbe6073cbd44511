"""`hsdump generate`: rewriting conversations with the model's own replies and their tokens."""

import itertools
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from hsdump.common.errors import UsageError
from hsdump.common.model_facts import read_model_facts
from hsdump.common.options import given_values
from hsdump.common.tasks import run_all
from hsdump.engines.selection import IMAGE_FLAGS
from hsdump.engines.vllm.client import RefusedError
from hsdump.jobs.generate.answerer import Answerer
from hsdump.jobs.generate.config import GenerateConfig
from hsdump.jobs.generate.endpoint import Endpoint, served_model
from hsdump.jobs.generate.migration import was_begun_by_0_1
from hsdump.jobs.generate.options import PLAIN_SAMPLING, RewriteOptions
from hsdump.jobs.generate.output import is_own_output
from hsdump.jobs.generate.plan import open_job, whole_record
from hsdump.jobs.generate.progress import GenerationSummary
from hsdump.jobs.generate.prompt_rows import PromptScanner, chosen_rows
from hsdump.jobs.generate.prompts import Prompter, generation_config
from hsdump.jobs.generate.reply_stage import ReplyStage
from hsdump.jobs.generate.rewrite import Rewriter, TurnGroup
from hsdump.jobs.generate.rows import Row, RowAnswer
from hsdump.jobs.launchers.launch import launch
from hsdump.jobs.stage import portable_values
from hsdump.prepare.chat.template import PROBE_USER
from hsdump.prepare.plan.options import MixOptions
from hsdump.prepare.plan.row_origin import origin_column
from hsdump.prepare.rows.conversation import IMAGE_MARK, Chat, RowError, Tokens
from hsdump.prepare.rows.image_fields import PLACEHOLDER
from hsdump.prepare.rows.options import ImageOptions
from hsdump.prepare.rows.rows import row_id
from hsdump.prepare.rows.sources import Source, find_sources
from hsdump.store.dump.notes import is_dismissed
from hsdump.store.replies.folder import ReplyFolder
from hsdump.store.replies.records import STOP_TOKENS, WEIGHTS, ReplyPlan, ReplyRecord

LOOP, EFFORT = "loop", "reasoning_effort"
# Each further request of a sample adds this to the seed, so that it draws new random numbers.
_SEED_STRIDE = 2**40
_LEFT_OUT = {
    LOOP: f"its reply repeats itself without end; --dismiss {LOOP} keeps such replies",
    "unfinished": "--drop-unfinished left out its replies",
}


def generate(config: GenerateConfig) -> GenerationSummary:
    """Rewrite the assistant turns of the input into `output_file`, or resume doing so."""
    stage = GenerateStage.open(config, input_sources(config))
    launch(stage, config)
    return stage.finish()


def input_sources(config: GenerateConfig) -> list[Source]:
    """Return the input files, without the job's own output if that lies in an input folder."""
    as_0_1 = not config.overwrite and was_begun_by_0_1(config.output_file)
    sources = find_sources(config, None if config.draws else config.limit, as_0_1=as_0_1)
    others = [
        source
        for source in sources
        if source.name in config.input_file or not is_own_output(source, config.output_file)
    ]
    return others or sources


class GenerateStage(ReplyStage):
    """The one stage of replies that can run in shares, and on other nodes."""

    batch_units = range(8, 129)  # a batch ends only with its longest reply

    @classmethod
    def open(
        cls, config: GenerateConfig, sources: Sequence[Source], root: Path | None = None
    ) -> Self:
        if config.weights and sources and len(config.weights) != len(config.input_file):
            raise UsageError("--weights needs one number for each --input-file")
        make = partial(_Generator, config, served_model(config))
        answerer, folder = open_job(make, sources, config.output_file, overwrite=config.overwrite)
        is_alone = len(config.shard_ids) == config.num_shards
        share = list(filter(config.takes, folder.units))
        return cls(answerer, folder, share, root, is_alone=is_alone, is_first=config.takes(0))

    def portable(self) -> dict[str, Any]:
        assert isinstance(self.answerer, _Generator)
        record = whole_record(self.answerer, self.folder.root)
        # The sampling values are spelled out, since that node may lack $THINK_*.
        sampling = {name: self.answerer.sampling[name] for name in PLAIN_SAMPLING}
        values = portable_values(
            given_values(self.answerer.options) | sampling, record.facts[WEIGHTS]
        )
        return {"settings": values, "root": str(self.root), "plan": self.folder.plan.identity}

    @classmethod
    def received(cls, document: Mapping[str, Any], share: Sequence[int]) -> Self:
        config = GenerateConfig(**document["settings"])
        folder = ReplyFolder(config.output_file)
        record = ReplyRecord.load(folder.root)
        if not record or folder.plan.identity != document["plan"]:
            raise UsageError(f"{folder.output} was planned anew after this job began: run it again")
        answerer = _Generator(config, served_model(config), record)
        if message := record.conflict(whole_record(answerer, folder.root), folder.output):
            raise UsageError(message)
        return cls(answerer, folder, share, Path(document["root"]), is_alone=False, is_first=False)


class _Generator(Answerer):
    options: GenerateConfig
    may_share_gpus = True

    def __init__(self, config: GenerateConfig, served: str, record: ReplyRecord | None) -> None:
        super().__init__(config, served, record)
        is_old = bool(record and record.begun_by_0_1)
        self._thinking = bool(config.thinking) if is_old else config.thinking
        self._prompter = Prompter(self.model, config, record, thinking=self._thinking)
        self._scanner = PromptScanner(config, self._prompter, is_old)
        self._prompter.load()
        own = {} if is_old else generation_config(self.model, config.vllm_flags)
        self.sampling = config.sampling(own)
        self.is_ordered, self.requests_per_row = config.keep_order, config.n
        self._check_efforts()

    def record(self) -> ReplyRecord:
        config = self.options
        own = config.column_flags() | config.model_dump(include={"max_seq_len", "drop_unfinished"})
        del own["text_column"]  # it has no turn to rewrite
        own |= {"n": config.n, "thinking": self._thinking, "seed": config.seed_for(0, 0)}
        newer = EFFORT, "ids_per_source", "mm_processor_kwargs"  # than release 0.1
        own |= {name: getattr(config, name) or None for name in newer}
        record = self._prompter.record({"command": "generate"} | self.sampling | own)
        if not self._scanner.begun_by_0_1:
            record.facts[STOP_TOKENS] = ",".join(map(str, sorted(self._prompter.end_ids))) or None
        record.flags = config.model_dump(
            include=set(RewriteOptions.model_fields), exclude_unset=True
        )
        record.flags["ids_per_source"] = config.ids_per_source
        return record

    def choice(self) -> dict[str, Any]:
        config = self.options
        own = {"limit": config.limit, "dismiss": sorted(config.dismiss)}
        return own | config.part(MixOptions).choice() | config.part(ImageOptions).choice()

    def rows(self, sources: Sequence[Source], plan: ReplyPlan, scratch: Path) -> Iterator[Row]:
        for dump in filter(None, (source.dump for source in sources)):
            vocab_size = read_model_facts(self.model).vocab_size
            dump.require_tokenizer(self.served, vocab_size, self._prompter.tokenizer_hash)
        return chosen_rows(self._scanner, sources, plan, scratch)

    def server_flags(self, plan: ReplyPlan) -> list[str]:
        kwargs = json.dumps(self.options.mm_processor_kwargs)
        flags = [*IMAGE_FLAGS, "--enable-scale-out", "--mm-processor-kwargs", kwargs]
        if plan.has_images:
            return flags
        return [] if self._prompter.has_tokenizer else ["--skip-tokenizer-init"]

    async def check(self, endpoint: Endpoint) -> None:
        await self._prompter.check(endpoint)

    async def answer(self, row: Row, endpoint: Endpoint) -> RowAnswer:
        config, prompt = self.options, self._scanner.read(row, with_image_data=True)
        efforts = {EFFORT: config.reasoning_effort} if config.reasoning_effort else {}
        sampling = config.dealt(self.sampling | efforts | prompt.sampling, row.index)
        given, effort = prompt.conversation, {k: sampling.pop(k) for k in efforts}
        if isinstance(given, Chat):
            given = replace(given, settings=effort | given.settings)
            effort = {name: given.settings[name] for name in given.settings.keys() & {EFFORT}}
        context = min(endpoint.context, config.max_seq_len or endpoint.context)
        max_tokens, keeps_loops = sampling.pop("max_tokens"), is_dismissed(LOOP, config.dismiss)

        def rewriter(number: int) -> Rewriter:
            seed = config.seed_for(row.index, number)
            seeds = itertools.repeat(None) if seed is None else itertools.count(seed, _SEED_STRIDE)

            def complete(ids: list[int], **fields: Any) -> Any:
                return endpoint.complete(ids, seed=next(seeds), **sampling, **fields)

            return Rewriter(self._prompter, complete, context, max_tokens, keeps_loops)

        rewriters = list(map(rewriter, range(config.n)))
        try:
            samples = await run_all(
                each.tokens(given)
                if isinstance(given, Tokens)
                else each.chat(given, prompt.forcing, prompt.images)
                for each in rewriters
            )
        except RefusedError as error:
            if error.status == 400:  # such as an id outside the vocabulary
                raise RowError("refused", str(error)) from None
            raise
        own_id = row_id(row.data, config) or row.id
        shared = origin_column(row.data, prompt.conversation, own_id, row.file)
        shared["sampling"] = {name: sampling[name] for name in PLAIN_SAMPLING} | effort
        if isinstance(given, Chat) and given.tools:
            shared["tools"] = given.tools
        answer = self._answer_of(row, samples, shared)
        loops = [each.loop for each in rewriters if each.loop]
        answer.samples += loops
        answer.counts["looping"] = len(loops)
        reason = LOOP if loops else "unfinished"
        return replace(answer, left_out=(reason, _LEFT_OUT[reason]))

    def _answer_of(
        self, row: Row, samples: list[list[TurnGroup]], shared: dict[str, Any]
    ) -> RowAnswer:
        answer, counts = RowAnswer([]), Counter[str]()
        for number, groups in enumerate(samples):
            name = f"{row.id}:s{number}" if len(samples) > 1 else row.id
            for group in groups:
                answer.samples += group.samples
                counts["cut"] += group.finish_reasons.count("length")
                counts.update(unfinished=not group.finished, dropped_turns=group.dropped_turns)
                if group.finished or not self.options.drop_unfinished:
                    line_id = f"{name}:t{group.first_turn}" if len(groups) > 1 else name
                    origin = {"source_id": row.id, "index": row.index, "sample": number}
                    answer.lines.append({"id": line_id} | origin | shared | _output_fields(group))
        answer.counts = {"written": len(answer.lines)} | {k: int(v) for k, v in counts.items()}
        return answer

    def _check_efforts(self) -> None:
        for effort in self.options.reasoning_effort:
            try:
                template = self._prompter.template_for(
                    Chat([PROBE_USER], settings={EFFORT: effort})
                )
            except RowError as error:
                raise UsageError(f"--reasoning-effort {effort}: {error.detail}") from None
            if not template.reads(EFFORT):
                raise UsageError("this model's template reads no --reasoning-effort: drop it")


def _output_fields(group: TurnGroup) -> dict[str, Any]:
    messages, images = group.messages, {"images": group.images} if group.images else {}
    if images:
        messages = [
            m | {"content": m["content"].replace(IMAGE_MARK, PLACEHOLDER)} for m in messages
        ]
    return images | {
        "messages": messages,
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
