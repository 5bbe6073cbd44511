"""The rows of `generate`: they are checked, named and drawn before any is answered."""

import base64
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hsdump.common.errors import UsageError
from hsdump.jobs.generate.config import GenerateConfig
from hsdump.jobs.generate.forced import FORCING_COLUMNS, Forcing, read_forcing
from hsdump.jobs.generate.options import ROW_SAMPLING, SamplingOptions
from hsdump.jobs.generate.prompts import Prompter
from hsdump.jobs.generate.rewrite import require_room, split_turns, untrained_runs, with_history
from hsdump.jobs.generate.rows import Row, read_rows
from hsdump.prepare.images.bytes import ImageLoader, read_file, read_inline
from hsdump.prepare.plan.batches import Batch, RowReader
from hsdump.prepare.plan.draw import Draw, Scan
from hsdump.prepare.plan.losses import LossCounter
from hsdump.prepare.plan.part_builder import id_prefixes
from hsdump.prepare.plan.processes import scanning
from hsdump.prepare.plan.scanner import Scanned, ScanResult
from hsdump.prepare.rows.columns import require_columns
from hsdump.prepare.rows.conversation import IMAGE_MARK, Chat, RowError, Text, Tokens, unsupported
from hsdump.prepare.rows.ids import Ids, content_hash, content_id, database, hash_row
from hsdump.prepare.rows.records import Record
from hsdump.prepare.rows.rows import parse_row, row_id
from hsdump.prepare.rows.sources import Source
from hsdump.store.dump.notes import objection
from hsdump.store.replies.records import ReplyPlan

# Fields that are no context of a prompt: its own settings, and an earlier reply's tokens.
_NO_CONTEXT = *FORCING_COLUMNS, *ROW_SAMPLING, "sampling", "input_ids", "loss_mask", "labels"


@dataclass(frozen=True)
class Prompt:
    conversation: Chat | Tokens
    forcing: Forcing
    sampling: dict[str, Any]  # what the row sets for itself
    images: Sequence[str] = ()  # as data URLs


@dataclass(frozen=True)
class PromptScanner:
    """Parses rows for `generate`. Called with a batch, it checks them, on any core."""

    options: GenerateConfig
    encoder: Prompter
    begun_by_0_1: bool  # that release left no row out for a field, and read no row's sampling

    def read(self, row: Row, *, with_image_data: bool = False) -> Prompt:
        """Raises RowError."""
        parsed, forcing = self._parse(row), read_forcing(row.data, self.encoder)
        if self.begun_by_0_1:
            return Prompt(parsed, forcing, {})
        if left_out := objection(parsed.notes, [*self.options.dismiss, *_NO_CONTEXT]):
            raise RowError(*left_out)
        try:
            given: dict[str, Any] = {name: row.data.get(name) for name in ROW_SAMPLING}
            sampling = SamplingOptions(**given).given_sampling()
        except UsageError as error:
            raise RowError("bad_sampling", f"the row's own {error}; mend or remove it") from None
        if not parsed.image_sources:
            return Prompt(parsed, forcing, sampling)
        if isinstance(parsed, Tokens) or any(map(_is_answer_with_image, parsed.messages)):
            raise unsupported("give the row as messages, with images only in the prompts")
        loaded = ImageLoader(self.options).load(parsed, Path(row.path))
        pairs = zip(loaded.images, parsed.image_sources, strict=True) if with_image_data else ()
        urls = [self._data_url(image.path, source) for image, source in pairs]
        return Prompt(loaded, forcing, sampling, urls)

    def __call__(self, batch: Batch) -> list[Scanned]:
        return [self._scan(Row.of(record)) for record in batch[1]]

    def content_key(self, record: Record) -> bytes:
        row = Row.of(record)
        return hash_row(row_id(row.data, self.options), self._parse(row))

    def _parse(self, row: Row) -> Chat | Tokens:
        """Prefer messages to ids: only messages let the template delimit turns."""
        if row.error:
            raise row.error
        settings: dict[str, Any] = {"need_answer": False, "table_columns": row.table_columns}
        settings |= {"takes_images": self.encoder.takes_images, "dismissed": self.options.dismiss}
        try:
            use_ids = self.options.input_ids_column is not None
            native = self.encoder.native_names
            parsed = parse_row(row.data, self.options, native=native, use_ids=use_ids, **settings)
        except RowError as error:
            if error.reason != "empty":
                raise
            parsed = parse_row(row.data, self.options, **settings)
        assert not isinstance(parsed, Text)
        return parsed

    def _scan(self, row: Row) -> Scanned:
        try:
            prompt = self.read(row)
            first, length, asked = self._measure(prompt)
            require_room(first, self.options.max_seq_len or first + 1)
        except RowError as error:
            return Scanned(row.row, result=ScanResult.of(error))
        key = content_hash([asked, prompt.sampling, [row.data.get(k) for k in FORCING_COLUMNS]])
        has_images = isinstance(prompt.conversation, Chat) and bool(prompt.conversation.images)
        result = ScanResult(key, length, notes="images" if has_images else None)
        return Scanned(row.row, row_hash=key, result=result)

    def _measure(self, prompt: Prompt) -> tuple[int, int, Any]:
        """Return the tokens of the first prompt and of the row as it is, and all that it asks."""
        given, encoder = prompt.conversation, self.encoder
        if isinstance(given, Tokens):
            if prompt.forcing.prefix or prompt.forcing.rules:
                raise RowError("bad_rules", "forced content needs messages, not input_ids")
            contexts = untrained_runs(given)
            return len(contexts[0]), len(given.input_ids), contexts
        turns = split_turns(given.messages)
        opening = with_history(given, turns[0][0])
        first = len(encoder.ids_of_prompt(encoder.prompt_text(opening)))
        later = given.messages[len(opening.messages) :] if self.options.token_budget else ()
        texts = (turn.get("reasoning_content", "") + turn["content"] for turn in later)
        length = first + sum(len(encoder.ids_of(text)) for text in texts)
        asked = [turns, given.tools, given.settings, [image.hash for image in given.images]]
        first += encoder.added_by_images(opening.images)
        return first, length + encoder.added_by_images(given.images), asked

    def _data_url(self, path: str | None, source: str | bytes) -> str:
        data = read_file(path) if path else read_inline(source, may_fetch=self.options.fetch_images)
        return f"data:image/*;base64,{base64.b64encode(data).decode()}"


def chosen_rows(
    scanner: PromptScanner, sources: Sequence[Source], plan: ReplyPlan, scratch: Path
) -> Iterator[Row]:
    """Yield the rows that the limit or the draw takes, in input order, with their ids or errors."""
    config, reader = scanner.options, RowReader(sources)
    if not scanner.begun_by_0_1:
        require_columns(sources, config.named_columns)
    losses = LossCounter(sources, ["duplicate"], draws=config.draws)
    with contextlib.ExitStack() as stack:
        ids, prompts = (Ids(stack.enter_context(database())) for _ in range(2))
        scans: Iterator[Scan]
        if config.draws:
            connection = stack.enter_context(database(scratch / "draw.sqlite"))
            draw = Draw(connection, config, reader, scanner, ())
            scans = stack.enter_context(contextlib.closing(draw.scans(config.limit)))
            plan.shares = draw.shares
        else:
            batches = reader.batches("Planning", limit=config.limit)
            scans = stack.enter_context(scanning(scanner, batches))
        every_row = _named_rows(sources, config, ids)
        for (source, _), results in scans:
            for scanned in results:
                place, result = (source, scanned.row), scanned.result
                row = next(row for number, row in every_row if (number, row.row) == place)
                key = config.drop_duplicates and not row.error and result.token_hash
                if result.reason:
                    row.error = RowError(result.reason, result.detail or "")
                elif key and prompts.take(key.hex(), *place):
                    row.error = RowError("duplicate", "an earlier row asks the same")
                plan.has_images |= bool(result.notes)
                losses.add(source, scanned, row.error)
                yield row
    plan.losses = losses.losses(config.input_file, reader.rows_read)


def _named_rows(
    sources: Sequence[Source], config: GenerateConfig, ids: Ids
) -> Iterator[tuple[int, Row]]:
    """Yield every row with its source's number. Its id does not depend on which rows are drawn."""
    prefixes, numbers = id_prefixes(sources), {s.name: n for n, s in enumerate(sources)}
    for row in read_rows(sources):
        number, own = numbers[row.file], row_id(row.data, config)
        prefixed = f"{prefixes[sources[number].path]}:{own}"
        if own:
            row.id = prefixed if config.ids_per_source else own
            holder = ids.take(row.id, number, row.row)
            if holder and holder.source != number:
                row.id, holder = prefixed, ids.take(prefixed, number, row.row)
            if holder:
                row.error = RowError("duplicate_id", "an earlier row has this id; rename one")
        elif not row.error:  # hash the whole row, since its forced content counts too
            stem = content_id(content_hash(row.data))
            row.id, _ = ids.take_numbered(stem, number, row.row, first_number=2)
        yield number, row


def _is_answer_with_image(message: dict[str, Any]) -> bool:
    return message["role"] == "assistant" and IMAGE_MARK in message["content"]
