"""engine.json: what only a loaded model can tell. The first engine writes it; others must agree."""

import json
from pathlib import Path
from typing import Any, Self

import xxhash

from hsdump.dump.record import DumpRecord
from hsdump.states.norm import FinalNorm


class EngineRecord(DumpRecord):
    file_name = "engine.json"
    if_damaged = "restore it from a copy, or move it away and run the same command again"

    engine: str  # its name and version, for people
    revision: str | None = None  # dump.json lacks it when the plan was made without the weights
    overrides: dict[str, str] = {}  # vLLM's flags that change the states
    norm: FinalNorm | None = None  # None without a final state, or when no formula fits

    def recipe(self, settings: Any) -> str:
        """A hash of these settings, and of what this engine adds to them."""
        own = self.model_dump(mode="json", include={"revision", "overrides", "norm"})
        return xxhash.xxh3_64_hexdigest(json.dumps([settings, own], sort_keys=True).encode())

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
