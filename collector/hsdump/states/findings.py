"""What checking one unit or file has found."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from hsdump.core.errors import DamagedError, HsdumpError
from hsdump.states.stored import MismatchError


@dataclass
class Findings:
    faults: list[str] = field(default_factory=list)
    damaged: list[Path] = field(default_factory=list)  # the files to blame; some may be missing
    mismatched: list[Path] = field(default_factory=list)  # whole, but not as the records say
    num_conversations: int = 0
    num_bytes: int = 0

    def blame(self, path: Path, fault: str) -> None:
        self.faults.append(fault)
        self.damaged.append(path)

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
        except Exception as error:  # damage can take any form, and must not end the check
            self.blame(path, f"{path} is damaged ({type(error).__name__}: {error})")
