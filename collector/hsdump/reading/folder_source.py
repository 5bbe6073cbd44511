"""A folder of a trainer's files with no dump.json, as `hsdump send` and other tools write."""

import dataclasses
import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hsdump.config import Format
from hsdump.core.errors import DamagedError, UsageError
from hsdump.formats.speculators_dataset import STATE_FILE
from hsdump.formats.speculators_rows import PUBLISHED
from hsdump.formats.torch_files import load_torch_file, read_speculators_file, read_torch_file
from hsdump.states.layout import SUFFIXES
from hsdump.states.stored import Stored


class FolderSource:
    """The files that the format's trainer would find, in the order of their names."""

    layers = None  # no trainer's format records them

    def __init__(
        self, root: Path, format: Format | None = None, hidden_size: int | None = None
    ) -> None:
        self.root, self._hidden_size = root.absolute(), hidden_size
        if not root.is_dir():
            raise UsageError(f"{root} is not a dump: there is no such folder")
        if format == "speculators" or (format is None and (root / PUBLISHED).is_dir()):
            self.format: Format = "speculators"
            self._arrow = _load_arrow(self.root)
            self.names = [f"{PUBLISHED}/hs_{row}.safetensors" for row in range(len(self._arrow))]
        else:
            self.format, self.names = _find_torch_files(self.root, format)

    def __len__(self) -> int:
        return len(self.names)

    @property
    def ids(self) -> list[str]:
        return self._listing[0]

    @property
    def lengths(self) -> np.ndarray:
        return self._listing[1]

    def read(self, position: int) -> Stored:
        path = self.root / self.names[position]
        try:
            if self.format == "speculators":
                return self._with_arrow_row(read_speculators_file(path, None), position)
            stored = read_torch_file(path, self.format, self._hidden_size)
        except FileNotFoundError:
            raise DamagedError(f"{path} is missing") from None
        name = re.sub(r"\.(pt|ckpt)(\.gz)?$", "", self.names[position])
        # Early ModelOpt dumps have no mask, and its trainer then trains on every token.
        mask = torch.ones_like(stored.input_ids) if stored.loss_mask is None else stored.loss_mask
        return dataclasses.replace(stored, id=stored.id or name, loss_mask=mask)

    @cached_property
    def _listing(self) -> tuple[list[str], np.ndarray]:
        """Such a folder has no index, so this opens every file."""
        pairs = [(str(s.id), len(s.input_ids)) for s in map(self.read, range(len(self)))]
        return [name for name, _ in pairs], np.array([length for _, length in pairs], np.int64)

    def _with_arrow_row(self, stored: Stored, position: int) -> Stored:
        row = self._arrow[position]
        if not torch.equal(torch.tensor(row["input_ids"]), stored.input_ids.long()):
            raise DamagedError(f"{stored.path} has other token ids than Arrow row {position}")
        name = str(row.get("conversation_id", position))
        return dataclasses.replace(stored, id=name, loss_mask=torch.tensor(row["loss_mask"]))


def _load_arrow(root: Path) -> Any:
    if not (root / STATE_FILE).exists():
        raise UsageError(f"{root} is not a speculators folder: it has no {STATE_FILE}")
    from datasets import load_from_disk

    try:
        dataset = load_from_disk(str(root)).with_format(None)
    except Exception as error:  # Arrow, JSON and datasets share no base class
        raise DamagedError(f"the Arrow dataset in {root} is damaged: {error}") from None
    if lacking := {"input_ids", "loss_mask"} - set(dataset.column_names):
        raise DamagedError(f"the Arrow dataset in {root} has no column {min(lacking)!r}")
    return dataset


def _find_torch_files(root: Path, format: Format | None) -> tuple[Format, list[str]]:
    names = sorted(
        os.path.relpath(os.path.join(folder, name), root)
        for folder, _, files in os.walk(root)
        for name in files
    )
    candidates: list[Format] = [format] if format else ["modelopt", "specforge"]
    for candidate in candidates:
        suffix = SUFFIXES[candidate]
        endings = (suffix, suffix + ".gz") if candidate.startswith("specforge") else suffix
        if found := [name for name in names if name.endswith(endings)]:
            by_keys = candidate == "specforge"
            return (_format_by_keys(root, found) if by_keys else candidate), found
    wanted = " or ".join(f"*{SUFFIXES[candidate]}" for candidate in candidates)
    raise UsageError(f"{root} is not a dump: it has no dump.json and no {wanted} files")


def _format_by_keys(root: Path, names: list[str]) -> Format:
    """Three layouts share the suffix .ckpt. The first file that loads tells which this is."""
    for name in names:
        try:
            keys = load_torch_file(root / name).keys()
        except DamagedError:
            continue
        if "aux_hidden_state" not in keys:
            return "eagle" if "hidden_state" in keys else "specforge-dflash"
        break
    return "specforge"
