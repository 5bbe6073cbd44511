"""A stamp ties a file of states to its dump, so that a stray or swapped file gives itself away.

It lies in a safetensors file's metadata, and in the comment that ends a torch file's zip.
"""

import os
import re
from pathlib import Path
from typing import NamedTuple, Self

from hsdump.store.containers.container import STAMP_KEY, STAMP_LENGTH
from hsdump.store.containers.safetensors import TensorFile

_STAMP = re.compile(r"hsdump:([0-9a-f]{16})-([0-9a-f]{16})")


class Stamp(NamedTuple):
    recipe: str  # a hash of the settings and the engine that decide the states
    contents: str  # a hash of the file's conversations

    def __str__(self) -> str:
        return f"hsdump:{self.recipe}-{self.contents}"

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """None for a file without one. A safetensors file of the wrong size is a DamagedError."""
        with path.open("rb", buffering=0) as file:
            is_safetensors = file.read(9)[8:] == b"{"
            file.seek(max(os.fstat(file.fileno()).st_size - STAMP_LENGTH, 0))
            text = file.read().decode("latin-1")
        if is_safetensors:
            text = str(TensorFile(path).facts.get(STAMP_KEY))
        return cls(*match.groups()) if (match := _STAMP.fullmatch(text)) else None
