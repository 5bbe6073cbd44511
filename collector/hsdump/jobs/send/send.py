"""`hsdump send`: dumping with the flags, folders and file names of ModelOpt's own script."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from hsdump.common.commit import make_folder, storage_errors
from hsdump.common.errors import DamagedError, UsageError
from hsdump.common.options import ModelOptions, given_values
from hsdump.common.outages import list_folder
from hsdump.common.tasks import run_to_end
from hsdump.common.terminal import log
from hsdump.engines.vllm.base import RemoteServer
from hsdump.engines.vllm.channel import Channel, ServerInfo
from hsdump.engines.vllm.engine import VllmEngine
from hsdump.engines.vllm.options import ServerOptions
from hsdump.jobs.activity import DumpProgress
from hsdump.jobs.driver import Driver
from hsdump.jobs.send.folder import (
    Names,
    check_existing,
    check_folder,
    claim_folder,
    settings_hash_of,
)
from hsdump.jobs.send.options import SendConfig
from hsdump.jobs.work import Work
from hsdump.prepare.chat.encoder import Encoder
from hsdump.prepare.chat.options import TokenOptions
from hsdump.prepare.rows.conversation import Parsed, RowError
from hsdump.prepare.rows.files import require_intact
from hsdump.prepare.rows.options import InputOptions
from hsdump.prepare.rows.records import Record
from hsdump.prepare.rows.rows import parse_row, row_id
from hsdump.prepare.rows.sources import read_records
from hsdump.store.dump.engine_record import EngineRecord
from hsdump.store.dump.notes import is_dismissed, objection
from hsdump.store.formats.torch_files import ModelOpt
from hsdump.store.states.conversation import Conversation
from hsdump.store.states.layout import StateSpec
from hsdump.store.writer.order import Fault, Order

UNIT_CONVERSATIONS = 16
LOGGED_ROWS = 20


@dataclass
class SendResult:
    rows: Counter[str] = field(default_factory=Counter)  # by outcome
    notes: Counter[str] = field(default_factory=Counter)  # rows, by note
    examples: dict[str, str] = field(default_factory=dict)  # the first row with each note
    missing_files: int = 0
    complete: bool = False


def send(config: SendConfig) -> SendResult:
    return run_to_end(_send(config))


async def _send(config: SendConfig) -> SendResult:
    result = SendResult()
    files = _input_files(config, result)
    check_folder(config.output_dir, (path for path, _ in files))
    options = ServerOptions(api_key=config.openai_api_key)
    async with RemoteServer(config.base_url, options) as server:
        claim = partial(claim_folder, config.output_dir)
        engine = VllmEngine(server, Channel.of(config), claim, proves=not config.skip_proofs)
        await server.start()
        served = [card["id"] for card in await server.client.models()]
        if config.model not in (None, served[0]):
            raise UsageError(f"{engine.name} serves {served[0]!r}, not {config.model!r}")
        await engine.start()
        reader = _UnitReader(config, engine.info, result)
        units = itertools.chain.from_iterable(map(reader.units, files))
        progress = DumpProgress()
        driver = Driver([engine], config, options.timeout, progress)
        try:
            stopped = await driver.drive(units)
        finally:
            progress.close()
    result.rows.update(dumped=progress.conversations, failed=progress.failed)
    has_gaps = result.rows["failed"] or result.missing_files
    result.complete = not (stopped or config.past_deadline or has_gaps)
    return result


def _input_files(config: SendConfig, result: SendResult) -> list[tuple[Path, str]]:
    """Return each input file of this process, with the name of its output folder."""
    names = [f"train-{shard + 1:05d}-{config.num_shards:05d}" for shard in config.shard_ids]
    if config.num_shards == 1 and not config.input_file.is_dir():
        read_records(config.input_file)  # refuses a missing file before any server is asked
        return [(config.input_file, names[0])]
    files = []
    for name in names:
        path = config.input_file / f"{name}.jsonl"
        if path.is_file():
            files.append((path, name))
        else:
            log(f"{path} does not exist, so its rows are not dumped.")
            result.missing_files += 1
    if not files:
        raise UsageError(f"{config.input_file} holds none of this process's shards")
    return files


class _FilesWork(Work):
    """A few conversations, by the paths of their files under `root`."""

    def __init__(self, root: Path, info: ServerInfo, files: dict[str, Conversation]) -> None:
        super().__init__()
        self._root, self._info, self._files = root.absolute(), info, files

    def next_order(self, engine: EngineRecord) -> Order | None:
        left = {name: c for name, c in self._files.items() if not (self._root / name).exists()}
        if not left:
            return None
        return Order(
            root=self._root,
            files=list(left),
            format=ModelOpt.name,
            conversations=list(left.values()),
            settings_hash=settings_hash_of(self._info),
            **asdict(StateSpec.of(self._info)),
        )

    def give_up(self, conversation: Conversation, fault: Fault) -> None:
        self._files = {name: c for name, c in self._files.items() if c is not conversation}


class _UnitReader:
    """Tokenizes input files into work, and counts the rows that it leaves out."""

    def __init__(self, config: SendConfig, info: ServerInfo, result: SendResult) -> None:
        self._config, self._info, self._result = config, info, result
        model = ModelOptions(
            model=config.model_card or info.model, trust_remote_code=config.trust_remote_code
        )
        limit = {"max_seq_len": config.max_seq_len}  # its default is ModelOpt's, and not ours
        self._encoder = Encoder(model, TokenOptions.pick(given_values(config) | limit))
        self._columns = InputOptions(input_file=[str(config.input_file)])
        self._num_logged = 0

    def units(self, file: tuple[Path, str]) -> Iterator[Work]:
        path, folder = file
        root = self._config.output_dir
        with storage_errors(root / folder):
            make_folder(root / folder)
        names = Names(list_folder(root / folder))
        require_intact(path)  # rows are sent before its checksum is reached
        records = itertools.islice(read_records(path), self._config.debug_max_num_conversations)
        batch: dict[str, Conversation] = {}
        for record in records:
            place = f"{path}, row {record.row}"
            with self._reporting(place):
                for name, conversation in self._missing(record, place, root / folder, names):
                    batch[f"{folder}/{name}"] = conversation
            if len(batch) >= UNIT_CONVERSATIONS:
                yield _FilesWork(root, self._info, batch)
                batch = {}
        if batch:
            yield _FilesWork(root, self._info, batch)

    def _missing(
        self, record: Record, place: str, folder: Path, names: Names
    ) -> Iterator[tuple[str, Conversation]]:
        """Yield a row's conversations that have no file yet, each with its file's name."""
        data = record.load()
        # ModelOpt's script ignores an `id` column, and our names must match its files.
        given = row_id({k: data[k] for k in data if k.lower() != "id"}, self._columns)
        whole_id = f"{record.row:08d}" if given is None else given
        whole_name = names.take(whole_id)
        if whole_name in names.existing:
            self._check_whole(folder / whole_name, whole_id, data)
            return
        for suffix, part in self._encoder.split(self._parse(data, self._config.dismiss)).items():
            with self._reporting(place):
                name = names.take(whole_id + suffix) if suffix else whole_name
                conversation = self._encode(part, place).numbered(record.row, whole_id + suffix)
                if name in names.existing:
                    self._check(folder / name, conversation.id, [conversation])
                else:
                    yield name, conversation

    def _parse(self, data: dict[str, Any], dismissed: Sequence[str]) -> Parsed:
        native = self._encoder.native_names
        return parse_row(data, self._columns, native=native, dismissed=dismissed)

    def _encode(self, parsed: Parsed, place: str) -> Conversation:
        (encoded,) = self._encoder.encode([parsed])
        if isinstance(encoded, RowError):
            raise encoded
        left_out = objection(encoded.notes, self._config.dismiss)
        if left_out:
            raise RowError(*left_out)
        for note in dict.fromkeys(encoded.notes):
            if not is_dismissed(note, self._config.dismiss):
                self._result.notes[note] += 1
                self._result.examples.setdefault(note, place)
        return encoded

    def _check_whole(self, path: Path, whole_id: str, data: dict[str, Any]) -> None:
        """Check a file that has all of a row, in today's form or in that of release 0.1."""
        forms: list[Parsed | None] = []
        with contextlib.suppress(RowError):
            forms.append(self._parse(data, ["*"]))
            forms.append(self._encoder.split(self._parse(data, self._config.dismiss)).get(""))
        encoded = self._encoder.encode(list(filter(None, forms)))
        # There may be none, as under a lower --max-seq-len than before.
        usable = (each for each in encoded if isinstance(each, Conversation))
        self._check(path, whole_id, [each.numbered(0, whole_id) for each in usable])

    def _check(self, path: Path, conversation_id: str, forms: list[Conversation]) -> None:
        if self._encoder.uses_date and not self._config.template_date:
            forms = []  # the template printed another date when the file was written
        check_existing(path, conversation_id, forms, self._info)
        self._result.rows["dumped before"] += 1

    @contextlib.contextmanager
    def _reporting(self, place: str) -> Iterator[None]:
        try:
            yield
        except RowError as error:
            self._report(place, f"{error.status} ({error.reason})", error.detail)
        except DamagedError as error:
            self._report(place, "failed", f"{error}. Move it away to have it dumped again")

    def _report(self, place: str, outcome: str, detail: str) -> None:
        self._result.rows[outcome] += 1
        self._num_logged += 1
        if self._num_logged <= LOGGED_ROWS or outcome == "failed":
            log(f"{place}: {outcome}: {detail}")
