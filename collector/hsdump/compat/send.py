"""`hsdump send`: the flags, folders and file names of ModelOpt's script, on hsdump's driver."""

import itertools
import json
import os
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from hsdump.capture.channel import Channel, ServerInfo
from hsdump.capture.order import Order
from hsdump.capture.receipt import Fault
from hsdump.compat.options import SendConfig
from hsdump.core.errors import UsageError
from hsdump.core.options import ModelOptions, given_values
from hsdump.core.tasks import run_to_end
from hsdump.core.terminal import log
from hsdump.dump.record import DumpRecord
from hsdump.engines.vllm_engine import VllmEngine
from hsdump.files.commit import make_folder, remove_dead_temps, storage_errors
from hsdump.formats.per_conversation import file_stem
from hsdump.formats.torch_files import ModelOpt
from hsdump.inputs.conversation import RowError
from hsdump.inputs.options import InputOptions
from hsdump.inputs.records import Record
from hsdump.inputs.rows import parse_row, row_id
from hsdump.inputs.sources import read_records
from hsdump.running.driver import Driver
from hsdump.running.progress import DumpProgress
from hsdump.running.work import Work
from hsdump.servers.options import ServerOptions
from hsdump.servers.remote import RemoteServer
from hsdump.states.conversation import Conversation
from hsdump.states.layout import StateSpec
from hsdump.states.norm import FinalNorm
from hsdump.tokens.encoder import Encoder
from hsdump.tokens.options import TokenOptions

UNIT_CONVERSATIONS = 16
LOGGED_ROWS = 20


@dataclass
class SendResult:
    rows: Counter[str] = field(default_factory=Counter)  # by outcome
    missing_files: int = 0
    complete: bool = False


def send(config: SendConfig) -> SendResult:
    return run_to_end(_send(config))


async def _send(config: SendConfig) -> SendResult:
    result = SendResult()
    files = _input_files(config, result)
    options = ServerOptions(api_key=config.openai_api_key)
    async with RemoteServer(config.base_url, options) as server:
        engine = VllmEngine(server, Channel.of(config), lambda info: _claim_folder(config, info))
        await server.start()
        served = [card["id"] for card in await server.client.models()]
        if config.model not in (None, served[0]):
            raise UsageError(f"{engine.name} serves {served[0]!r}, not {config.model!r}")
        await engine.start()
        remove_dead_temps(config.output_dir)
        reader = _Reader(config, engine.info, result.rows)
        units = itertools.chain.from_iterable(map(reader.units, files))
        progress = DumpProgress()
        driver = Driver([engine], config, progress)
        try:
            stopped = await driver.drive(units)
        finally:
            progress.close()
    result.rows.update(dumped=progress.conversations, failed=progress.failed)
    result.complete = not (stopped or config.past_deadline or progress.failed)
    return result


def _input_files(config: SendConfig, result: SendResult) -> list[tuple[Path, str]]:
    """Each input file, and its output folder."""
    names = [f"train-{shard + 1:05d}-{config.num_shards:05d}" for shard in config.shard_ids]
    if config.num_shards == 1 and not config.input_file.is_dir():
        read_records(config.input_file)  # refuses a missing file before any server is asked
        return [(config.input_file, names[0])]
    files = []
    for name in names:
        if (path := config.input_file / f"{name}.jsonl").is_file():
            files.append((path, name))
        else:
            log(f"{path} does not exist, and is passed over.")
            result.missing_files += 1
    if not files:
        raise UsageError(f"{config.input_file} holds none of this process's shards")
    return files


class _SendRecord(DumpRecord, extra="allow"):
    """A .pt file records neither model nor layers, so the folder does. Extras are vLLM's flags."""

    file_name = "hsdump-send.json"

    model: str
    layers: tuple[int, ...]
    dtype: str

    def conflict(self, wanted: Self, root: Path) -> str | None:
        if self.model_dump() == wanted.model_dump():
            return None
        return (
            f"{root} holds states of {self.model_dump_json()}, but the server makes "
            f"{wanted.model_dump_json()}: use another --output-dir"
        )

    def as_bytes(self) -> bytes:
        """On one line: earlier releases compare this file as text."""
        return json.dumps(self.model_dump()).encode() + b"\n"


def _claim_folder(config: SendConfig, info: ServerInfo) -> None:
    if not info.final_state:
        raise UsageError(
            "ModelOpt needs the final state: start the server without --no-final-state"
        )
    states = {"model": info.revision or info.model, "layers": info.layers, "dtype": info.dtype}
    _SendRecord.model_validate(states | info.record.overrides).claim(config.output_dir)


class _Files(Work):
    def __init__(self, root: Path, info: ServerInfo, files: dict[str, Conversation]) -> None:
        super().__init__()
        self._root, self._info, self._files = root.absolute(), info, files

    def next_order(self, norm: FinalNorm | None) -> Order | None:
        left = {name: c for name, c in self._files.items() if not (self._root / name).exists()}
        if not left:
            return None
        spec = asdict(StateSpec.of(self._info))
        files, conversations = list(left), list(left.values())
        return Order(
            root=self._root, files=files, format=ModelOpt.name, conversations=conversations, **spec
        )

    def give_up(self, conversation: Conversation, fault: Fault) -> None:
        self._files = {name: c for name, c in self._files.items() if c is not conversation}


class _Reader:
    def __init__(self, config: SendConfig, info: ServerInfo, counts: Counter[str]) -> None:
        self._config, self._info, self._counts = config, info, counts
        model = ModelOptions(
            model=config.model_card or info.model, trust_remote_code=config.trust_remote_code
        )
        tokens = given_values(config) | {"max_seq_len": config.max_seq_len}  # our own default
        self._encoder = Encoder(model, TokenOptions.pick(tokens))
        self._columns = InputOptions(input_file=[str(config.input_file)])
        self._num_logged = 0

    def units(self, file: tuple[Path, str]) -> Iterator[Work]:
        path, folder = file
        root = self._config.output_dir
        with storage_errors(root / folder):
            make_folder(root / folder)
        names = _Names(set(os.listdir(root / folder)))
        records = itertools.islice(read_records(path), self._config.debug_max_num_conversations)
        batch: dict[str, Conversation] = {}
        for record in records:
            try:
                name, conversation = self._read(record, names)
                batch[f"{folder}/{name}"] = conversation
            except FileExistsError:
                self._counts["dumped before"] += 1
            except RowError as error:
                self._report(path, record, error)
            if len(batch) == UNIT_CONVERSATIONS:
                yield _Files(root, self._info, batch)
                batch = {}
        if batch:
            yield _Files(root, self._info, batch)

    def _read(self, record: Record, names: "_Names") -> tuple[str, Conversation]:
        data = record.load()
        # ModelOpt's script ignores an `id` column, and our names must match its files.
        given = row_id({key: data[key] for key in data if key.lower() != "id"}, self._columns)
        conversation_id = f"{record.row:08d}" if given is None else given
        name = names.take(conversation_id)
        (encoded,) = self._encoder.encode([parse_row(data, self._columns)])
        if isinstance(encoded, RowError):
            raise encoded
        return name, Conversation(record.row, conversation_id, encoded.input_ids, encoded.loss_mask)

    def _report(self, path: Path, record: Record, error: RowError) -> None:
        self._counts[f"{error.status} ({error.reason})"] += 1
        self._num_logged += 1
        if self._num_logged <= LOGGED_ROWS:
            log(f"{path}, row {record.row}: {error.status} ({error.reason}): {error.detail}")


class _Names:
    """`<id>.pt` wherever that is a plain name which no other id has, even ignoring case."""

    def __init__(self, existing: set[str]) -> None:
        self._existing = existing
        self._ids: set[str] = set()
        self._folded: set[str] = set()

    def take(self, conversation_id: str) -> str:
        """Raises FileExistsError if the conversation has its file already."""
        if conversation_id in self._ids:
            raise RowError("duplicate_id", "an earlier row has this id; give each its own")
        self._ids.add(conversation_id)
        name = f"{conversation_id}.pt"
        plain = name.isprintable() and "/" not in name and len(name.encode()) <= 255
        if name not in self._existing and (not plain or _fold(name) in self._folded):
            name = f"{file_stem(name + '~')}.pt"  # with a tilde it always gets a hash
        self._folded.add(_fold(name))
        if name in self._existing:
            raise FileExistsError(name)
        return name


def _fold(name: str) -> str:
    return unicodedata.normalize("NFD", name).casefold()
