"""Reads single tensors of a checkpoint. From the hub it fetches only the files that hold them."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, KeysView
from pathlib import Path

from safetensors import SafetensorError, safe_open

from hsdump.common.errors import UsageError, first_line
from hsdump.common.lazy import torch

WEIGHTS_FILE, INDEX_SUFFIX = "model.safetensors", ".index.json"
_FILE_NAMES = (
    *(WEIGHTS_FILE, "consolidated.safetensors", "adapter_model.safetensors"),
    *("pytorch_model.bin", "adapter_model.bin"),
)


class UnreadableWeightsError(UsageError):
    """The files of a model, an adapter or a drafter are missing or damaged."""


@contextlib.contextmanager
def reading(source: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
        raise UnreadableWeightsError(f"cannot read {source}: {first_line(error)}") from None


def find_file(source: str, name: str, revision: str | None = None) -> Path | None:
    """Locate a file of a folder or of a repository on the hub. Return None if it has none."""
    if Path(source).is_dir():
        return Path(source, name) if Path(source, name).is_file() else None
    if source.startswith((".", "/")):
        raise FileNotFoundError("there is no such folder")
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return Path(hf_hub_download(source, name, revision=revision))
    except EntryNotFoundError:  # offline, this is also raised for a file that is not cached
        return None


class WeightFiles:
    """The tensors in a folder, or in a repository at one revision."""

    def __init__(self, source: str, revision: str | None = None) -> None:
        self.source, self._revision = source, revision
        self.has_index = False
        with reading(source):
            self._files = self._list()

    @property
    def names(self) -> KeysView[str]:
        return self._files.keys()

    def is_on_disk(self) -> bool:
        """Whether the source is a folder that has all the files of its index."""
        return all(Path(self.source, name).exists() for name in set(self._files.values()))

    def read(self, name: str) -> torch.Tensor:
        """Return a tensor that maps its file, so that rows which are not used are not read."""
        with reading(self.source):
            path = find_file(self.source, self._files[name], self._revision)
            if not path:
                raise FileNotFoundError(f"it lacks {self._files[name]}, which holds {name}")
            if path.suffix == ".bin":
                return _load_pickled(path)[name]
            with safe_open(path, "pt") as file:
                return file.get_tensor(name)

    def module(self, name: str) -> dict[str, torch.Tensor]:
        """Return the tensors of one module, by their own names, such as `weight`."""
        parts = (each.rpartition(".") for each in self.names)
        return {own: self.read(f"{name}.{own}") for parent, _, own in parts if parent == name}

    def _list(self) -> dict[str, str]:
        for name in _FILE_NAMES:
            if index := find_file(self.source, name + INDEX_SUFFIX, self._revision):
                self.has_index = True
                return dict(json.loads(index.read_bytes())["weight_map"])
            path = find_file(self.source, name, self._revision)
            if path and path.suffix == ".bin":
                return dict.fromkeys(_load_pickled(path), name)
            if path:
                with safe_open(path, "pt") as file:
                    return dict.fromkeys(file.keys(), name)
        raise FileNotFoundError(f"it has no {WEIGHTS_FILE}, and no index of its weights")


def _load_pickled(path: Path) -> dict[str, torch.Tensor]:
    return dict(torch.load(path, "cpu", weights_only=True, mmap=True))
