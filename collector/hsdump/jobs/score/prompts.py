"""Draws the prompts to score: for each conversation, all that comes before one of its answers."""

import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hsdump.common.errors import UsageError
from hsdump.common.model_facts import ModelFacts
from hsdump.common.options import given_values
from hsdump.jobs.generate.config import GenerateConfig
from hsdump.jobs.generate.prompt_rows import PromptScanner, chosen_rows
from hsdump.jobs.generate.prompts import Prompter
from hsdump.jobs.generate.rewrite import split_turns, with_history
from hsdump.jobs.score.drafter import Drafter
from hsdump.jobs.score.options import ScoreConfig
from hsdump.prepare.rows.conversation import Chat, RowError
from hsdump.prepare.rows.dump_rows import DumpRows
from hsdump.prepare.rows.sources import find_sources
from hsdump.store.dump.names import HALVES
from hsdump.store.dump.ownership import is_dump, is_view
from hsdump.store.dump.plan import source_names
from hsdump.store.dump.view import members_of
from hsdump.store.replies.records import ReplyPlan
from hsdump.training.record import HSDUMP_FOLDER, VALIDATION_VIEW
from hsdump.training.servable import ServableRecord

IMAGES = "images"  # a reason to leave a conversation out


@dataclass(frozen=True)
class Question:
    number: int  # of its conversation, among those that are scored
    source: str
    ids: list[int]


def prompt_folder(config: ScoreConfig, drafter: Drafter) -> Path | None:
    """Return the dump or view that has the prompts, or None if --input-file has them."""
    if config.input_file:
        return None
    if config.dump:
        for folder in config.dump, config.dump / HALVES[1]:
            if is_dump(folder) or is_view(folder):
                return folder
        raise UsageError(f"{config.dump} is no dump or view: give other prompts as --input-file")
    outputs = [Path(drafter.path).parent] if drafter.record else []
    if isinstance(drafter.record, ServableRecord):
        outputs.append(drafter.record.output)
    for view in (output / HSDUMP_FOLDER / VALIDATION_VIEW for output in outputs):
        if is_view(view):
            return view
    raise UsageError(
        f"found no prompts that {drafter.path} was validated on: name a dump, or give --input-file"
    )


class QuestionReader:
    def __init__(self, config: ScoreConfig, prompter: Prompter, target: ModelFacts) -> None:
        self._config, self._prompter, self._target = config, prompter, target
        self._chance = random.Random(config.seed or 0)
        self.left_out = Counter[str]()

    def read(self, folder: Path | None, scratch: Path) -> list[Question]:
        """Return the questions in a random order, so that any first few are a sample too.

        Each prompt comes once: the intervals and the proof take them for independent evidence.
        """
        found, seen = [], set[tuple[int, ...]]()
        for source, ids in self._of_dump(folder) if folder else self._of_files(scratch):
            if tuple(ids) in seen:
                self.left_out["repeated"] += 1
            elif len(ids) + 1 < (self._target.max_positions or np.inf):
                found.append((source, ids))
                seen.add(tuple(ids))
            else:
                self.left_out["too_long"] += 1
        if not found:
            reasons = ", ".join(f"{count:,} {name}" for name, count in self.left_out.items())
            where = folder or ", ".join(self._config.input_file)
            raise UsageError(f"{where} has no prompt to score ({reasons or 'it is empty'})")
        self._chance.shuffle(found)
        return [Question(number, *each) for number, each in enumerate(found)]

    def _of_dump(self, folder: Path) -> Iterator[tuple[str, list[int]]]:
        """Only plans are read, so the dump need hold no states."""
        self._require_tokenizer(DumpRows(folder, [folder]))
        members = [(member, member.dump.plan()) for member in members_of(folder)]
        indexes = [member.indexes_in(plan) for member, plan in members]
        total = sum(map(len, indexes))
        drawn = np.sort(self._chance.sample(range(total), min(self._config.sample, total)))
        for (_, plan), own in zip(members, indexes, strict=True):
            sources, chosen = source_names(plan), drawn[(drawn >= 0) & (drawn < len(own))]
            drawn = drawn - len(own)
            for each in plan.read_in_order(own[chosen.astype(np.int64)]):
                if each.images:
                    self.left_out[IMAGES] += 1
                else:
                    ids = self._before_an_answer(each.input_ids, each.loss_mask)
                    yield sources[each.index].as_py(), ids

    def _of_files(self, scratch: Path) -> Iterator[tuple[str, list[int]]]:
        """Read the rows as `generate` does."""
        own = {"sample": self._config.sample, "output_file": scratch / "unused", "vllm_args": []}
        config = GenerateConfig.pick(given_values(self._config) | own)
        sources = find_sources(config, None)
        for dump in filter(None, (source.dump for source in sources)):
            self._require_tokenizer(dump)
        self._prompter.load()
        scanner = PromptScanner(config, self._prompter, False)
        for row in chosen_rows(scanner, sources, ReplyPlan(), scratch):
            try:
                given = scanner.read(row).conversation
                if isinstance(given, Chat):
                    yield row.file, self._before_a_turn(given)
                else:
                    yield row.file, self._before_an_answer(given.input_ids, given.loss_mask)
            except RowError as error:
                self.left_out[error.reason] += 1

    def _require_tokenizer(self, dump: DumpRows) -> None:
        target = self._target
        dump.require_tokenizer(target.name, target.vocab_size, self._prompter.tokenizer_hash)

    def _before_an_answer(self, ids: np.ndarray, mask: np.ndarray | None) -> list[int]:
        """Tokens without a mask are all prompt. A text that is all trained is cut in half."""
        if mask is None or not mask.any():
            return list(ids.tolist())
        starts = np.flatnonzero(np.diff(mask.astype(np.int8)) > 0) + 1
        starts = starts[starts > 1] if mask[1:].all() else starts  # as after a lone start token
        end = self._chance.choice(starts.tolist() or [(len(ids) + 1) // 2])
        return list(ids[:end].tolist())

    def _before_a_turn(self, chat: Chat) -> list[int]:
        """Choose among the first turn and those that have only recorded answers before them."""
        if chat.images:
            raise RowError(IMAGES, "it has images")
        messages = chat.messages
        ends = [len(split_turns(messages)[0][0])]
        for at in range(ends[0], len(messages)):
            turn = messages[at]
            if turn["role"] == "assistant":
                if not (turn["content"] or turn.get("tool_calls")):
                    break
            elif at + 1 == len(messages) or messages[at + 1]["role"] == "assistant":
                ends.append(at + 1)
        asked = with_history(chat, messages[: self._chance.choice(ends)])
        return self._prompter.ids_of_prompt(self._prompter.prompt_text(asked))
