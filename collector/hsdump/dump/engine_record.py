"""engine.json: what only a loaded model can tell. The first engine writes it; others must agree."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from hsdump.core.errors import DamagedError, UsageError
from hsdump.files.commit import commit_bytes
from hsdump.states.norm import FinalNorm

FILE_NAME = "engine.json"


class EngineRecord(BaseModel):
    engine: str  # its name and version, for people
    revision: str | None = None  # dump.json lacks it when the plan was made without the weights
    overrides: dict[str, str] = {}  # vLLM's flags that change the states
    norm: FinalNorm | None = None  # None without a final state, or when no formula fits

    @classmethod
    def load(cls, root: Path) -> "EngineRecord | None":
        try:
            return cls.model_validate_json((root / FILE_NAME).read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError:
            raise DamagedError(f"{root / FILE_NAME} is damaged: delete it and run again") from None

    def claim(self, root: Path) -> "EngineRecord":
        """Record this engine, or check it against the recorded one. Return the dump's record."""
        if not (root / FILE_NAME).exists():
            commit_bytes(root, root / FILE_NAME, self.model_dump_json(indent=2).encode() + b"\n")
        stored = self.load(root) or self
        differences = [
            f"  {name}: {stored.overrides.get(name, 'not set')} in the dump, "
            f"{self.overrides.get(name, 'not set')} now"
            for name in sorted(stored.overrides.keys() | self.overrides.keys())
            if stored.overrides.get(name) != self.overrides.get(name)
        ]
        if stored.revision and self.revision and stored.revision != self.revision:
            differences.append(
                f"  the model's weights: {stored.revision} in the dump, {self.revision} now"
            )
        if stored.norm and not (self.norm and stored.norm.same_as(self.norm)):
            differences.append("  the weights of the model's final norm differ")
        if differences:
            raise UsageError(
                f"{root} was made by an engine with other settings. Use those, or another "
                "--output-dir:\n" + "\n".join(differences)
            )
        return stored
