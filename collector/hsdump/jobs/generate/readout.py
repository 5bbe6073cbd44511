"""`hsdump readout`: the probability of each multiple-choice option, before or after thinking."""

import math
import re
import string
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

from hsdump.common.errors import UsageError
from hsdump.common.tasks import run_all
from hsdump.jobs.generate.answerer import Answerer
from hsdump.jobs.generate.config import ReadoutConfig
from hsdump.jobs.generate.endpoint import Endpoint, WrongReplyError, served_model
from hsdump.jobs.generate.options import NO_PENALTIES, PLAIN_SAMPLING
from hsdump.jobs.generate.plan import open_job
from hsdump.jobs.generate.progress import GenerationSummary
from hsdump.jobs.generate.prompts import Prompter
from hsdump.jobs.generate.reply_stage import ReplyStage
from hsdump.jobs.generate.rewrite import require_room
from hsdump.jobs.generate.rows import Row, RowAnswer, Sample
from hsdump.jobs.launchers.launch import launch
from hsdump.prepare.rows.conversation import Chat, RowError
from hsdump.prepare.rows.fields import check_unicode, fields, unpacked
from hsdump.prepare.rows.options import InputOptions
from hsdump.prepare.rows.rows import parse_row, row_id
from hsdump.prepare.rows.sources import file_source
from hsdump.store.replies.records import ReplyRecord

LETTERS = string.ascii_uppercase
INSTRUCTION = "Answer with the letter of one option."
_USUAL_COLUMNS = InputOptions(input_file=[])
_LETTER = (
    r"[\s*_`$(\[]*(?:\\(?:text\w*|math\w+)\{)?(?:(?i:option|choice) )?\(?([A-Z])(?![\w'\u2019])"
)
# The ways to state an answer, the surest first. "A" and "I" are words too if a word follows.
_STATEMENTS = (
    r"(?:(?i:answer|option|choice)[*_ ]*(?:is\b|would be|must be|:)|答案[是为:\uff1a]|\\boxed\{)"
    rf"[*_ :]*{_LETTER}(?![*_)]* (?:or|and) [*_(]*[A-Z]\b)(?!(?<=[AI]) (?!because|since|as )[a-z])",
    rf"\A{_LETTER}(?:\W*|[*_]*[.):][*_]* [^\n]*\s*)\Z",  # nothing but the letter and its option
    r"(?<!not )(?:\*\*|\()([A-Z])(?:\*\*|\))\W*\Z",  # the last word, and marked
)


@dataclass(frozen=True)
class Item:
    id: Any
    chat: Chat
    order: list[int]  # position i, and so letter i, shows options[order[i]]
    chain: str | None  # a chain of thought that the row supplies


def read_item(row: Row) -> Item:
    data, found = row.data, fields(row.data)
    row.id = row_id(data, _USUAL_COLUMNS)
    options = unpacked(found.get("options"))
    if not isinstance(options, list) or not 2 <= len(options) <= len(LETTERS):
        raise RowError("bad_item", f"options must be a list of 2 to {len(LETTERS)} texts")
    if not set(map(type, options)) <= {str, int, float, bool}:
        raise RowError("bad_item", "each of the options must be a text or a number")
    positions = list(range(len(options)))
    order = unpacked(found.get("order", positions))
    if not isinstance(order, list) or set(map(type, order)) != {int} or sorted(order) != positions:
        raise RowError("bad_item", f"order must hold each of 0 to {positions[-1]} once")
    chain = found.get("chain")
    if not isinstance(chain, str | None):
        raise RowError("bad_item", "chain must be a text")
    check_unicode(chain, "the chain")
    shown = [str(options[at]) for at in order]
    chat = _chat(data, found, shown)
    text = "\n".join(message["content"] for message in chat.messages)
    has_letters = set(re.findall(r"\b[A-Z]\b", text)) >= set(LETTERS[: len(shown)])
    if not (has_letters or all(option in text for option in shown)):
        raise RowError("bad_item", "the messages show neither the options nor their letters")
    return Item(found.get("id", row.index if row.id is None else row.id), chat, order, chain)


def _chat(data: dict[str, Any], found: dict[str, Any], shown: list[str]) -> Chat:
    if "question" in found and not found.get("messages"):
        if not isinstance(found["question"], str):
            raise RowError("bad_item", "question must be a text")
        listed = "\n".join(map("{}. {}".format, LETTERS, shown))
        prompt = f"{found['question']}\n\n{listed}\n\n{INSTRUCTION}"
        data = {"prompt": prompt, "system": found.get("system")}
    try:
        chat = parse_row(data, _USUAL_COLUMNS, need_answer=False, use_ids=False)
    except RowError as error:
        if error.reason == "empty":
            raise RowError("bad_item", "give a question, or a list of messages") from None
        raise
    assert isinstance(chat, Chat)
    if chat.messages[-1]["role"] == "assistant":
        raise RowError("bad_item", "the messages end with an answer; remove that turn")
    return chat


def readout(config: ReadoutConfig) -> GenerationSummary:
    """Score or answer the multiple-choice items of `input_file`, or resume doing so."""
    if config.latency:
        config = config.model_copy(update={"max_inflight": 1, "num_engines": 1})
    make, sources = partial(_Reader, config, served_model(config)), [file_source(config.input_file)]
    answerer, folder = open_job(make, sources, config.output_file, overwrite=config.overwrite)
    stage = ReplyStage(answerer, folder, folder.units)
    launch(stage)
    return stage.finish()


async def read_letters(endpoint: Endpoint, prompt: list[int], letters: list[int]) -> list[float]:
    """Return the log-softmax over `letters` alone, which is the same in every vLLM logprob mode."""
    require_room(len(prompt), endpoint.context)
    choice = await endpoint.complete(
        prompt,
        max_tokens=1,
        allowed_token_ids=letters,
        logprob_token_ids=letters,
        logprobs=len(letters),
        return_tokens_as_token_ids=True,
        **PLAIN_SAMPLING | NO_PENALTIES,
    )
    try:
        found = choice["logprobs"]["top_logprobs"][0]
        values = [float(found[f"token_id:{token}"]) for token in letters]
    except (LookupError, TypeError):
        raise WrongReplyError(
            "the reply lacks a letter's log-probability; start the server with "
            f"--logprobs-mode processed_logprobs and --max-logprobs of {len(letters)} or more"
        ) from None
    top = max(values)
    total = top + math.log(sum(math.exp(value - top) for value in values))
    return [value - total for value in values]


def parse_answer(text: str, count: int) -> str | None:
    """Return the last of the `count` option letters that the text states as its answer, if any."""
    for statement in _STATEMENTS:
        if letters := re.findall(statement, text, re.ASCII):
            return letters[-1] if letters[-1] in LETTERS[:count] else None
    return None


class _Reader(Answerer):
    options: ReadoutConfig

    def __init__(self, config: ReadoutConfig, served: str, record: ReplyRecord | None) -> None:
        super().__init__(config, served, record)
        self._sampling = config.sampling({})  # a readout is the same protocol for every model
        self._plain = Prompter(self.model, config, record, thinking=False)
        self._thinking = Prompter(self.model, config, record, thinking=True)
        self._prompter = self._thinking if config.thinking else self._plain
        self.is_ordered, self.requests_per_row = not config.thinking, config.n

    def record(self) -> ReplyRecord:
        config = self.options
        own = config.model_dump(include={"post_readout", "latency", "n", "thinking"})
        own["seed"] = config.seed_for(0, 0)
        return self._prompter.record({"command": "readout"} | self._sampling | own)

    def prepare(self) -> None:
        self._prompter.load()
        self._letters = [self._prompter.ids_of(letter) for letter in LETTERS]
        self._markers = self._prompter.markers
        self._closing_ids = self._prompter.ids_of(self._markers.closing)
        if self.options.post_readout and len(self._closing_ids) != 1:
            raise UsageError(
                f"--post-readout needs {self._markers.closing} to be one token of this model"
            )

    async def check(self, endpoint: Endpoint) -> None:
        await self._prompter.check(endpoint)

    async def answer(self, row: Row, endpoint: Endpoint) -> RowAnswer:
        item = read_item(row)
        letters, prompt = self._letter_ids(len(item.order)), self._prompt(item)
        has_bos = prompt[0] == self._prompter.tokenizer.bos_token_id
        line = {"id": item.id, "order": item.order, "prompt_tokens": len(prompt) - has_bos}
        answer, started = RowAnswer([line]), time.perf_counter()
        if self.options.thinking:
            seed_row = 0 if self.options.latency else row.index
            seeds = [self.options.seed_for(seed_row, number) for number in range(self.options.n)]
            sampling = self.options.dealt(self._sampling, row.index)
            think = partial(self._think, endpoint, prompt, letters)
            samples = await run_all(think(sampling | {"seed": seed}) for seed in seeds)
            line["samples"] = samples
            answer.samples = [Sample(s["tokens"], s["closed"], bool(s["answer"])) for s in samples]
            if failed := sum("post_error" in sample for sample in samples):
                answer.counts["post_errors"] = failed
        else:
            line["logprobs"] = await read_letters(endpoint, prompt, letters)
        if self.options.latency:
            line["seconds"] = time.perf_counter() - started
        return answer

    def _letter_ids(self, count: int) -> list[int]:
        for letter, ids in zip(LETTERS, self._letters[:count], strict=False):
            if len(ids) != 1 or ids[0] == self._prompter.tokenizer.unk_token_id:
                raise UsageError(f"the letter {letter} is not one token of this model")
        return [ids[0] for ids in self._letters[:count]]

    def _prompt(self, item: Item) -> list[int]:
        if item.chain is None:
            return self._prompter.ids_of_prompt(self._prompter.prompt_text(item.chat))
        if self.options.thinking:
            raise RowError("bad_item", "the row supplies a chain; remove it, or drop --thinking")
        text, markers = self._thinking.prompt_text(item.chat), self._markers
        if not text.rstrip().endswith(markers.opening):
            text += markers.opening
        text += "" if text.endswith("\n") else "\n"
        return self._thinking.ids_of_prompt(f"{text}{item.chain}\n{markers.closing}{markers.gap}")

    async def _think(
        self, endpoint: Endpoint, prompt: list[int], letters: list[int], sampling: dict[str, Any]
    ) -> dict[str, Any]:
        room = require_room(len(prompt), endpoint.context)
        sampling["max_tokens"] = min(room, sampling["max_tokens"] or room)
        choice = await endpoint.complete(prompt, **sampling)
        ids, finish = choice["token_ids"], choice["finish_reason"]
        text = self._prompter.text_of(ids[:-1] if finish == "stop" else ids)
        parts = self._markers.split(self._markers.opening, text)
        sample = {"text": text, "tokens": len(ids), "finish": finish, "closed": parts.closed}
        sample |= {"looped": not parts.closed, "answer": parse_answer(parts.answer, len(letters))}
        if not self.options.post_readout:
            return sample
        if self._closing_ids[0] not in ids:
            return sample | {"post_lp": None}
        # Reuse the sampled ids: encoded anew, their text could miss the prefix cache.
        chain = ids[: ids.index(self._closing_ids[0]) + 1] + self._prompter.ids_of(
            self._markers.gap
        )
        try:
            return sample | {"post_lp": await read_letters(endpoint, prompt + chain, letters)}
        except RowError as error:  # no room; the chain took long to sample, so keep it
            return sample | {"post_lp": None, "post_error": str(error)}
