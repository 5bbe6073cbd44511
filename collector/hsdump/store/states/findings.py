"""What checking one unit or file has found."""

import contextlib
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from hsdump.common.errors import DamagedError, HsdumpError, first_line
from hsdump.store.states.stored import MismatchError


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

    def add(self, other: "Findings") -> None:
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
