"""What reaches the terminal: logs on stderr, sizes for people, and users' text made harmless."""

import os
import re
import sys

from tqdm import tqdm

from hsdump.common.secrets import without_credentials

# C0 and C1 controls, line separators, direction overrides and lone surrogates.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, *, keep: str = "") -> str:
    """Spell out control characters, except those in `keep`."""
    return _CONTROLS.sub(lambda m: m[0] if m[0] in keep else ascii(m[0])[1:-1], text)


def log(message: str) -> None:
    """Write a message to stderr without tearing a progress bar."""
    tqdm.write(printable(without_credentials(message), keep="\n"), file=sys.stderr)


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} PB"


def open_closed_streams() -> None:
    """Under `>&-` Python has no stdout, and the next file that is opened would become it."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w" if number else "r"))  # noqa: SIM115
            os.set_inheritable(getattr(sys, name).fileno(), True)
