"""engine.json: what only a loaded model can tell. The first engine writes it; others must agree."""

from pathlib import Path
from typing import Self

from hsdump.dump.record import DumpRecord
from hsdump.states.norm import FinalNorm


class EngineRecord(DumpRecord):
    file_name = "engine.json"
    if_damaged = "delete it and run again"

    engine: str  # its name and version, for people
    revision: str | None = None  # dump.json lacks it when the plan was made without the weights
    overrides: dict[str, str] = {}  # vLLM's flags that change the states
    norm: FinalNorm | None = None  # None without a final state, or when no formula fits

    def conflict(self, wanted: Self, root: Path) -> str | None:
        differences = [
            f"  {name}: {self.overrides.get(name, 'not set')} in the dump, "
            f"{wanted.overrides.get(name, 'not set')} now"
            for name in sorted(self.overrides.keys() | wanted.overrides.keys())
            if self.overrides.get(name) != wanted.overrides.get(name)
        ]
        if self.revision and wanted.revision and self.revision != wanted.revision:
            differences.append(
                f"  the model's weights: {self.revision} in the dump, {wanted.revision} now"
            )
        if self.norm and not (wanted.norm and self.norm.same_as(wanted.norm)):
            differences.append("  the weights of the model's final norm differ")
        if not differences:
            return None
        lead = (
            f"{root} was made by an engine with other settings. Use those, or another --output-dir:"
        )
        return "\n".join([lead, *differences])
