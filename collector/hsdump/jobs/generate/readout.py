"""`hsdump readout`: the probability of each multiple-choice option, before or after thinking."""

import math
import re
import string
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hsdump.common.errors import UsageError
from hsdump.common.tasks import run_all, run_to_end
from hsdump.common.terminal import log
from hsdump.jobs.generate.config import ReadoutConfig
from hsdump.jobs.generate.endpoint import (
    Endpoint,
    WrongReplyError,
    job_servers,
    model_options,
    served_model,
)
from hsdump.jobs.generate.job import GenerationJob
from hsdump.jobs.generate.options import NO_PENALTIES, PLAIN_SAMPLING
from hsdump.jobs.generate.progress import GenerationSummary
from hsdump.jobs.generate.prompts import END_THINK, THINK, Prompter, prompt_settings
from hsdump.jobs.generate.rows import Outcome, Row, Sample
from hsdump.prepare.rows.conversation import Chat, RowError
from hsdump.prepare.rows.fields import check_unicode, fields, unpacked
from hsdump.prepare.rows.options import InputOptions
from hsdump.prepare.rows.rows import parse_row, row_id
from hsdump.prepare.rows.sources import Source, file_source

LETTERS = string.ascii_uppercase
INSTRUCTION = "Answer with the letter of one option."
_USUAL_COLUMNS = InputOptions(input_file=[])


@dataclass(frozen=True)
class Item:
    id: Any
    chat: Chat
    order: list[int]  # position i, and so letter i, shows options[order[i]]
    chain: str | None  # a chain of thought that the row supplies
    shows_options: bool  # whether the messages contain every option's text


def read_item(row: Row) -> Item:
    data = row.record.load()
    found = fields(data)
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
    name = found.get("id", row.index if row.id is None else row.id)
    return Item(name, chat, order, chain, all(option in text for option in shown))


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
    sources = [file_source(config.input_file)]

    async def run() -> GenerationSummary:
        async with job_servers(config) as servers:
            model = await served_model(config, servers)
            return await _ReadoutJob(config, sources, model).run(servers, model)

    return run_to_end(run())


async def read_letters(endpoint: Endpoint, prompt: list[int], letters: list[int]) -> list[float]:
    """Return the log-softmax over `letters` alone, which is the same in every vLLM logprob mode."""
    _require_room(endpoint, prompt)
    choice = await endpoint.complete(
        prompt,
        max_tokens=1,
        allowed_token_ids=letters,
        logprob_token_ids=letters,
        logprobs=len(letters),
        return_tokens_as_token_ids=True,
        **PLAIN_SAMPLING,
        **NO_PENALTIES,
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
    """Return the first of the `count` option letters that stands alone after the chain."""
    match = re.search(
        rf"\b[{LETTERS[:count]}]\b(?!['\u2019]\w)", text.partition(END_THINK)[2], re.A
    )
    return match[0] if match else None


class _ReadoutJob(GenerationJob):
    line_keys = ("id", "order", "prompt_tokens")

    def __init__(self, config: ReadoutConfig, sources: Sequence[Source], model: str) -> None:
        super().__init__(config, sources, config.output_file)
        self._config, self._sampling = config, config.sampling()
        self._plain = Prompter(model_options(config, model), config, thinking=False)
        self._thinking = Prompter(model_options(config, model), config, thinking=True)
        self._prompter = self._thinking if config.thinking else self._plain
        self._has_warned = False
        self.ordered, self.requests_per_row = not config.thinking, config.n
        self.default_inflight = 256 if config.thinking else 512
        if config.latency:
            self.default_inflight = 1

    def settings(self) -> dict[str, Any]:
        config = self._config
        own = config.model_dump(include={"post_readout", "latency"})
        return {"command": "readout"} | prompt_settings(config) | config.sampling_settings() | own

    def model_hashes(self) -> dict[str, str | None]:
        return self._prompter.hashes()

    def prepare(self) -> None:
        self._prompter.load()
        self._letters = [self._prompter.ids_of(letter) for letter in LETTERS]
        self._end_think = self._prompter.ids_of(END_THINK)
        if self._config.post_readout and len(self._end_think) != 1:
            log(f"{END_THINK} is not one token of this model, so every post_lp will be null.")

    async def check(self, endpoint: Endpoint) -> None:
        await self._prompter.check(endpoint)

    async def answer(self, row: Row, endpoint: Endpoint) -> Outcome:
        item = read_item(row)
        if not item.shows_options and not self._has_warned:
            self._has_warned = True
            log(f"{row.place}: the messages are sent as they are, but do not show the options.")
        letters, prompt = self._letter_ids(len(item.order)), self._prompt(item)
        has_bos = prompt[0] == self._prompter.tokenizer.bos_token_id
        line = {"id": item.id, "order": item.order, "prompt_tokens": len(prompt) - has_bos}
        outcome, started = Outcome([line]), time.perf_counter()
        if self._config.thinking:
            seed_row = 0 if self._config.latency else row.index
            seeds = [self._config.seed_for(seed_row, number) for number in range(self._config.n)]
            samples = await run_all(self._think(endpoint, prompt, letters, s) for s in seeds)
            line["samples"] = samples
            outcome.samples = [Sample(s["tokens"], s["closed"], bool(s["answer"])) for s in samples]
            if failed := sum("post_error" in sample for sample in samples):
                outcome.counts["post_errors"] = failed
        else:
            line["logprobs"] = await read_letters(endpoint, prompt, letters)
        if self._config.latency:
            line["seconds"] = time.perf_counter() - started
        return outcome

    def _letter_ids(self, count: int) -> list[int]:
        for letter, ids in zip(LETTERS, self._letters[:count], strict=False):
            if len(ids) != 1 or ids[0] == self._prompter.tokenizer.unk_token_id:
                raise UsageError(f"the letter {letter} is not one token of this model")
        return [ids[0] for ids in self._letters[:count]]

    def _prompt(self, item: Item) -> list[int]:
        if item.chain is None:
            return self._prompter.ids_of_prompt(self._prompter.prompt_text(item.chat))
        if self._config.thinking:
            raise RowError("bad_item", "the row supplies a chain; remove it, or drop --thinking")
        text = self._thinking.prompt_text(item.chat)
        if not text.endswith(f"{THINK}\n"):
            text += "\n" if text.endswith(THINK) else f"{THINK}\n"
        return self._thinking.ids_of_prompt(f"{text}{item.chain}\n{END_THINK}\n\n")

    async def _think(
        self, endpoint: Endpoint, prompt: list[int], letters: list[int], seed: int | None
    ) -> dict[str, Any]:
        room = _require_room(endpoint, prompt)
        budget = min(room, self._config.max_tokens or room)
        choice = await endpoint.complete(prompt, max_tokens=budget, seed=seed, **self._sampling)
        ids, finish = choice["token_ids"], choice["finish_reason"]
        text = self._prompter.text_of(ids[:-1] if finish == "stop" else ids)
        closed = END_THINK in text
        sample = {"text": text, "tokens": len(ids), "finish": finish, "closed": closed}
        sample |= {"looped": not closed, "answer": parse_answer(text, len(letters))}
        if not self._config.post_readout:
            return sample
        if len(self._end_think) != 1 or self._end_think[0] not in ids:
            return sample | {"post_lp": None}
        # Reuse the sampled ids: encoded anew, their text could miss the prefix cache.
        chain = ids[: ids.index(self._end_think[0]) + 1] + self._prompter.ids_of("\n\n")
        try:
            return sample | {"post_lp": await read_letters(endpoint, prompt + chain, letters)}
        except RowError as error:  # no room; the chain took long to sample, so keep it
            return sample | {"post_lp": None, "post_error": str(error)}


def _require_room(endpoint: Endpoint, prompt: list[int]) -> int:
    """Return how many tokens fit after the prompt, and raise a RowError if none does."""
    if len(prompt) >= endpoint.context:
        raise RowError(
            "too_long",
            f"{len(prompt)} tokens leave no room in {endpoint.context}; "
            "raise the server's --max-model-len",
        )
    return endpoint.context - len(prompt)
