"""What checking one unit or file has found."""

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
from hsdump.store.states.layout import POST, PRE, slot_label
from hsdump.store.states.stored import MismatchError, Stored


@dataclass(frozen=True)
class Flaw:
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
    """The first flaw in tensors [rows, slots, H], whose slots together have these labels."""
    measured = [_measure(part) for part in parts if part.numel()]
    if not measured:
        return None
    not_finite, zero = (np.concatenate(columns, axis=1) for columns in zip(*measured, strict=True))
    if not_finite.any():
        row, column = np.argwhere(not_finite)[0]
        return Flaw(int(row), labels[column])
    zero[:, 0] &= labels[0] not in (slot_label("0"), "slot 0")  # a padding token's embedding may be
    if zero.any():
        row, column = np.argwhere(zero)[0]
        return Flaw(int(row), labels[column], is_zero=True)
    return None


def check_values(stored: Stored, layers: Sequence[int] | None) -> None:
    count = stored.aux.shape[1]
    labels = [slot_label(str(k)) for k in layers] if layers else [f"slot {i}" for i in range(count)]
    last = {slot: s for slot, s in ((PRE, stored.pre), (POST, stored.post)) if s is not None}
    parts = [stored.aux, *(states[:, None] for states in last.values())]
    if odd := [part.dtype for part in parts if not is_float(part)]:
        raise DamagedError(f"{stored.path} has states of {odd[0]}")
    if flaw := find_flaw(parts, [*labels, *map(slot_label, last)]):
        raise DamagedError(f"{stored.path} {flaw.describe(f'token {flaw.row}')}")


def _measure(states: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """For each row and slot: whether a value is not finite, and whether all are zero.

    It compares the bits as integers, which needs no copy and keeps up with the checksum.
    """
    limit = ELEMENTS[element_name(states.dtype)].not_finite_bits or 0
    signed = states.view(ELEMENTS[f"int{8 * states.itemsize}"].dtype).numpy()
    highest = signed.view(f"u{signed.itemsize}").max(axis=-1)  # of the negative values, if any
    sign = 1 << (8 * signed.itemsize - 1)
    return (signed.max(axis=-1) >= limit) | (highest >= sign + limit), highest == 0


@dataclass
class Findings:
    faults: list[str] = field(default_factory=list)
    damaged: list[Path] = field(default_factory=list)  # the files to blame; some may be missing
    mismatched: list[Path] = field(default_factory=list)  # whole, but not as the records say
    unfinished: list[str] = field(default_factory=list)  # what the next run does by itself
    num_agreeing: int = 0  # files that are as the records say
    num_conversations: int = 0
    num_bytes: int = 0

    def blame(self, path: Path, fault: str) -> None:
        self.faults.append(fault)
        self.damaged.append(path)

    def disown(self, path: Path, why: str) -> None:
        """A file that hsdump did not write. Not even a repair moves it."""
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
        """Record what goes wrong inside as a fault of this file."""
        try:
            yield
        except MismatchError as error:
            self.faults.append(str(error))
            self.mismatched.append(path)
        except DamagedError as error:
            self.blame(path, str(error))
        except FileNotFoundError:
            self.blame(path, f"{path} is missing")
        except OSError as error:  # permissions or a failing mount: the file itself may be sound
            self.faults.append(f"{path} cannot be read: {error.strerror}")
        except HsdumpError:
            raise
        except Exception as error:  # no evidence against the file: our own libraries may be broken
            cause = f"{type(error).__name__}: {first_line(error)}"
            self.faults.append(f"{path} could not be checked ({cause}): check the installation")
