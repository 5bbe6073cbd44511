"""Checking states for NaN and zeros, and collecting the faults of a unit or a file."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from hsdump.common.dtypes import ELEMENTS, element_name
from hsdump.common.errors import DamagedError, HsdumpError, first_line
from hsdump.common.lazy import torch
from hsdump.common.outages import raise_if_outage
from hsdump.store.states.layout import POST, PRE, slot_label
from hsdump.store.states.stored import MismatchError, Stored


@dataclass(frozen=True)
class Flaw:
    """A state that is all zeros or not finite."""

    row: int
    label: str
    is_zero: bool = False  # else it is not finite

    def describe(self, place: str) -> str:
        if self.is_zero:
            return f"has only zeros at {place}, in {self.label}"
        return f"holds NaN or infinity in {self.label} at {place}"


def is_float(tensor: torch.Tensor) -> bool:
    element = ELEMENTS.get(element_name(tensor.dtype))
    return element is not None and element.not_finite_bits is not None


def find_flaw(parts: Sequence[torch.Tensor], labels: Sequence[str]) -> Flaw | None:
    """Find the first flaw in tensors [rows, slots, H]. `labels` name all their slots in turn."""
    measured = [_measure(part) for part in parts if part.numel()]
    if not measured:
        return None
    not_finite, zero = (np.concatenate(columns, axis=1) for columns in zip(*measured, strict=True))
    if not_finite.any():
        row, column = np.argwhere(not_finite)[0]
        return Flaw(int(row), labels[column])
    if labels[0] in (slot_label("0"), "slot 0"):
        zero[:, 0] = False  # a padding token's embedding may be zero
    if zero.any():
        row, column = np.argwhere(zero)[0]
        return Flaw(int(row), labels[column], is_zero=True)
    return None


def check_values(stored: Stored, layers: Sequence[int] | None) -> None:
    """Raise DamagedError for a state that is not floating-point, not finite or all zeros."""
    if layers:
        labels = [slot_label(str(layer)) for layer in layers]
    else:
        labels = [f"slot {number}" for number in range(stored.aux.shape[1])]
    parts = [stored.aux]
    for slot, states in (PRE, stored.pre), (POST, stored.post):
        if states is not None:
            labels.append(slot_label(slot))
            parts.append(states[:, None])
    for part in parts:
        if not is_float(part):
            raise DamagedError(f"{stored.path} has states of {part.dtype}")
    if flaw := find_flaw(parts, labels):
        raise DamagedError(f"{stored.path} {flaw.describe(f'token {flaw.row}')}")


def _measure(states: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Return two masks [rows, slots]: has a value that is not finite, and has only zeros.

    Comparing the bits as integers needs no copy, and is as fast as the checksum.
    """
    limit = ELEMENTS[element_name(states.dtype)].not_finite_bits or 0
    signed = states.view(ELEMENTS[f"int{8 * states.itemsize}"].dtype).numpy()
    highest = signed.view(f"u{signed.itemsize}").max(axis=-1)  # of the negative values, if any
    sign = 1 << (8 * signed.itemsize - 1)
    return (signed.max(axis=-1) >= limit) | (highest >= sign + limit), highest == 0


@dataclass
class Findings:
    """What a check has found. Those of several units or files can be added up."""

    faults: list[str] = field(default_factory=list)
    damaged: list[Path] = field(default_factory=list)  # files that are damaged or missing
    missing: list[Path] = field(default_factory=list)  # act on these only after `confirm_absent`
    mismatched: list[Path] = field(default_factory=list)  # intact, but they contradict the records
    unfinished: list[str] = field(default_factory=list)  # what the next run will mend by itself
    num_agreeing: int = 0  # files that agree with the records
    num_conversations: int = 0
    num_bytes: int = 0

    def add_damaged(self, path: Path, fault: str) -> None:
        self.faults.append(fault)
        self.damaged.append(path)

    def add_foreign(self, path: Path, why: str) -> None:
        """Report a file that hsdump did not write. A repair never moves it."""
        self.faults.append(f"{path} {why}: move it out of the folder")

    def add(self, other: Findings) -> None:
        for name, value in vars(other).items():
            setattr(self, name, operator.iadd(getattr(self, name), value))

    @property
    def contradicts_records(self) -> bool:
        """Whether the records are more likely to be wrong than the files."""
        return bool(self.mismatched) and not self.num_agreeing

    @contextlib.contextmanager
    def checking(self, path: Path) -> Iterator[None]:
        """Record an error in the block as a fault of this file. An outage is raised instead."""
        try:
            yield
        except MismatchError as error:
            self.faults.append(str(error))
            self.mismatched.append(path)
        except DamagedError as error:
            self.add_damaged(path, str(error))
        except FileNotFoundError:
            self.add_damaged(path, f"{path} is missing")
            self.missing.append(path)
        except OSError as error:  # such as permissions: the file itself may be sound
            raise_if_outage(error, path)
            self.faults.append(f"{path} cannot be read: {error.strerror}")
        except HsdumpError:
            raise
        except Exception as error:  # no evidence against the file: our own libraries may be broken
            raise_if_outage(error, path)
            cause = f"{type(error).__name__}: {first_line(error)}"
            self.faults.append(f"{path} could not be checked ({cause}): check the installation")
