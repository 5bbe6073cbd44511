"""What reaches the terminal: logs and progress bars, with keys and control characters hidden."""

import contextlib
import io
import os
import re
import sys
import time
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

HIDDEN = "***"

_CREDENTIALS = re.compile(r"(?<=:/)(/?)[^\s'\"]*@")  # in a URL, also if a Path has made // into /
_SECRET_FLAG = re.compile(r"-[\w-]*(key|token|secret|password)", re.IGNORECASE)
# A trainer's setting on the command line, such as tracking.wandb_key=...
_SECRET_OVERRIDE = re.compile(r"\b(\w+\.(?:wandb_key|swanlab_key|\w*_token))=[^\s']+")

# C0 and C1 controls, line separators, direction overrides and lone surrogates.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def without_credentials(text: str) -> str:
    return _CREDENTIALS.sub(rf"\1{HIDDEN}@", text)


def is_secret_flag(word: str) -> bool:
    return bool(_SECRET_FLAG.fullmatch(word.partition("=")[0]))


def without_keys(text: str, words: Sequence[str]) -> str:
    """Hide the values that a command line gives to flags like --api-key, mistyped ones too."""
    for word, following in zip(words, [*words[1:], ""], strict=False):
        key = word.partition("=")[2] or following
        if key and is_secret_flag(word):
            text = re.sub(rf"(?<![\w-]){re.escape(key)}(?![\w-])", HIDDEN, text)
    return without_credentials(_SECRET_OVERRIDE.sub(rf"\1={HIDDEN}", text))


class Progress:
    """A progress bar and clock that begin at `start`, so that start-up time is not counted."""

    def __init__(self, total: int | None, *, initial: int = 0, **style: Any) -> None:
        """`style` is passed to tqdm."""
        self.position = initial
        self._total, self._style = total, style
        self._started_at = 0.0
        self._bar: tqdm | None = None

    @property
    def started(self) -> bool:
        return self._bar is not None

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started_at

    def start(self) -> None:
        if self._bar is None:
            self._started_at = time.monotonic()
            self._bar = tqdm(total=self._total, initial=self.position, **self._style)

    def advance(self, count: int) -> None:
        """A negative count takes back the work of a lost attempt."""
        self.position += count
        if self._bar is not None:
            with _lossy():
                self._bar.update(count)

    def annotate(self, text: str) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(text, refresh=False)

    def close(self) -> None:
        if self._bar is not None:
            with _lossy():
                self._bar.close()


def printable(text: str, *, keep: str = "") -> str:
    """Escape control characters, except those in `keep`."""
    return _CONTROLS.sub(lambda m: m[0] if m[0] in keep else ascii(m[0])[1:-1], text)


def log(message: str) -> None:
    """Write a message to stderr without tearing a progress bar."""
    with _lossy():
        tqdm.write(printable(without_credentials(message), keep="\n"), file=sys.stderr)


def _lossy() -> contextlib.AbstractContextManager[None]:
    """A job's log often lies on the shared mount. A line lost there must not end the job."""
    return contextlib.suppress(OSError)


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} PB"


def escape_what_the_locale_lacks() -> None:
    """Print a row's characters as escapes where the terminal's encoding does not have them."""
    if isinstance(sys.stdout, io.TextIOWrapper) and "utf" not in sys.stdout.encoding.lower():
        sys.stdout.reconfigure(errors="backslashreplace")


def open_closed_streams() -> None:
    """Point closed standard streams at /dev/null, or the next file would become one."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w" if number else "r"))  # noqa: SIM115
            os.set_inheritable(getattr(sys, name).fileno(), True)
