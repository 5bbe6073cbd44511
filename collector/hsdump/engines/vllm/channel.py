"""The meta channel: a private folder through which a client and a server's plugin talk.

The client writes KEY.meta and names KEY in each request; the plugin answers with KEY.receipt.
Paths and masks travel only here, never over HTTP.
"""

import contextlib
import os
import re
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from hsdump.common.commit import storage_errors
from hsdump.common.errors import HsdumpError, UsageError
from hsdump.engines.capture_options import ChannelOptions
from hsdump.engines.trial import Trial
from hsdump.store.codecs import CodecName
from hsdump.store.dump.engine_record import EngineRecord
from hsdump.store.dump.image_setup import ImageSetup
from hsdump.store.states.norm import NormFit
from hsdump.store.writer.order import Order, Receipt

# In a request's vllm_xargs: the key, its first prompt's position in the order, and their number.
KEY_ARG, POSITION_ARG, COUNT_ARG = "hsdump_meta", "hsdump_slot", "hsdump_count"
KEY_PATTERN = re.compile(r"[0-9a-zA-Z_-]{1,64}")
_OWN_FILE = re.compile(r"([0-9a-f]{32})\.(meta|receipt|trial|tmp)")  # named by new_key
RESTARTED = "restarted"  # the reason given when an order was meant for another server
MAX_FILE_BYTES = 1 << 30
TOUCH_SECONDS = 10  # a waiting client touches its meta file this often

Message = TypeVar("Message", bound=BaseModel)


class ChannelError(HsdumpError):
    """A meta file cannot be used."""


class ServerInfo(BaseModel):
    """A server's answer to a probe: which model it serves, and what it captures."""

    instance: str  # a random id, new at every start
    model: str
    revision: str | None
    num_layers: int
    hidden_size: int
    layers: tuple[int, ...]
    final_state: bool
    dtype: CodecName  # the model's own
    max_model_len: int
    step_tokens: int  # vLLM's --max-num-batched-tokens
    skips_blocks: bool = False
    adapter: str | None = None  # the folder of the LoRA adapter that the probe named
    adapter_revision: str | None = None
    record: EngineRecord
    rank: int = 0  # of data parallelism
    num_ranks: int = 1
    num_stages: int = 1  # of pipeline parallelism
    on_gpu: bool = False
    is_quantized: bool = False
    norm_fit: NormFit | None = None  # only if no formula fits the norm
    images: ImageSetup | None = None  # None if the server takes no images


class Meta(BaseModel):
    """The contents of KEY.meta."""

    model_config = ConfigDict(extra="forbid")

    protocol: Literal[2] = 2  # raise it whenever a client could mislead an older plugin
    order: Order | None  # None asks for the server's info: a probe
    instance: str | None = None  # the server that the order is meant for
    lora: str | None = None


class Answer(Receipt):
    """The contents of KEY.receipt."""

    server: ServerInfo | None = None  # in the answer to a probe


def explain_refusal(detail: str) -> str:
    """Give the remedy if a plugin, of this release or any other, refuses a meta file's protocol."""
    if " is malformed: protocol: " not in detail:
        return detail
    return (
        "the client and the server are of different releases of hsdump: restart `hsdump serve` "
        "from the client's release"
    )


def new_key() -> str:
    return os.urandom(16).hex()


def _read_own_file(path: Path) -> bytes:
    """Read a regular file that this user owns. Another user's must not choose where we write."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            if status.st_uid != os.geteuid():
                raise ChannelError(f"{path} belongs to another user")
            if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_FILE_BYTES:
                raise ChannelError(f"{path} is not a regular file of at most 1 GiB")
            return file.read()
    except OSError as error:
        raise ChannelError(f"cannot read {path}: {error.strerror}") from None


def read_message(path: Path, kind: type[Message]) -> Message:
    try:
        return kind.model_validate_json(_read_own_file(path))
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"{part}: " for part in first["loc"])
        raise ChannelError(f"{path} is malformed: {place}{first['msg']}") from None


class Channel:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        _make_private(self.folder)

    @classmethod
    def of(cls, options: ChannelOptions) -> "Channel":
        # Not $TMPDIR: it often differs between a server's job and its client's.
        root = options.channel_dir or Path(f"/tmp/hsdump-{os.geteuid()}")
        _make_private(root)
        return cls(root / (options.meta_channel_id or "default"))

    def meta_path(self, key: str) -> Path:
        return self.folder / f"{key}.meta"

    def receipt_path(self, key: str) -> Path:
        return self.folder / f"{key}.receipt"

    def post(self, key: str, meta: Meta) -> None:
        self._write(self.meta_path(key), meta.model_dump_json().encode())

    def read_meta(self, key: str) -> Meta:
        try:
            return read_message(self.meta_path(key), Meta)
        except ChannelError as error:
            raise ChannelError(explain_refusal(str(error))) from None

    def answer(self, key: str, answer: Answer) -> None:
        self._write(self.receipt_path(key), answer.model_dump_json().encode())

    def answer_trial(self, key: str, trial: Trial) -> None:
        self._write(self.folder / f"{key}.trial", trial.as_bytes())
        self.answer(key, Answer())

    def read_trial(self, key: str) -> Trial:
        return Trial.parse(_read_own_file(self.folder / f"{key}.trial"))

    def answered(self) -> set[str]:
        # Not `exists`: NFS would go on saying no for a while after the file has appeared.
        names = os.listdir(self.folder)
        return {name.removesuffix(".receipt") for name in names if name.endswith(".receipt")}

    def last_changes(self) -> Iterable[tuple[str, int]]:
        """Return each key that has files here, with the latest mtime of those files."""
        changed: dict[str, int] = {}
        for match in filter(None, map(_OWN_FILE.fullmatch, os.listdir(self.folder))):
            with contextlib.suppress(FileNotFoundError):
                touched = (self.folder / match[0]).lstat().st_mtime_ns
                changed[match[1]] = max(touched, changed.get(match[1], 0))
        return changed.items()

    def read_answer(self, key: str) -> Answer:
        return read_message(self.receipt_path(key), Answer)

    def withdraw(self, key: str) -> None:
        """End an attempt. If it is unfinished, the plugin discards its files."""
        for kind in ("meta", "receipt", "trial", "tmp"):
            with contextlib.suppress(OSError):
                (self.folder / f"{key}.{kind}").unlink()

    def _write(self, path: Path, data: bytes) -> None:
        temp = self.folder / f"{new_key()}.tmp"
        with storage_errors(path):
            _make_private(self.folder)  # /tmp is swept on some machines
            try:
                with open(os.open(temp, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                    file.write(data)
                temp.replace(path)
            finally:
                temp.unlink(missing_ok=True)


def _make_private(folder: Path) -> None:
    with storage_errors(folder):
        if not folder.parent.is_dir():
            _make_private(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)
        ours = folder.lstat().st_uid == folder.stat().st_uid == os.geteuid()
        if not ours or folder.stat().st_mode & stat.S_IWOTH:
            raise UsageError(
                f"{folder} cannot be the meta channel, as other users can write to it: "
                "give --channel-dir a folder of your own"
            )
