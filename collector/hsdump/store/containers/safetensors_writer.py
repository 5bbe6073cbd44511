"""A safetensors file whose header is written last, with a CRC-32 for every tensor."""

import json
import struct
from collections.abc import Mapping
from typing import Any

from zlib_ng import zlib_ng

from hsdump.common.dtypes import ELEMENTS
from hsdump.store.containers.container import PAGE, STAMP_KEY, STAMP_LENGTH, TensorSpec, round_up

METADATA_KEY, METADATA_CRC_KEY = "hsdump", "hsdump_crc32"


def facts_checksum(facts: str) -> str:
    return f"{zlib_ng.crc32(facts.encode()):08x}"


class SafetensorsFile:
    def __init__(self, tensors: Mapping[str, TensorSpec], facts: Mapping[str, Any]) -> None:
        self._facts = facts
        self._entries: dict[str, Any] = {}
        end = 0
        for name, spec in tensors.items():
            start, end = end, end + spec.nbytes
            code = ELEMENTS[spec.element].safetensors_code
            self._entries[name] = {"dtype": code, "shape": spec.shape, "data_offsets": [start, end]}
        longest = self._header(dict.fromkeys(tensors, 2**32 - 1), "0" * STAMP_LENGTH)
        self._start = round_up(8 + len(longest), PAGE)
        self.offsets = {n: self._start + e["data_offsets"][0] for n, e in self._entries.items()}
        self.size = self._start + end

    def framing(self, crcs: Mapping[str, int], stamp: str = "") -> list[tuple[int, bytes]]:
        length = self._start - 8
        return [(0, struct.pack("<Q", length) + self._header(crcs, stamp).ljust(length))]

    def _header(self, crcs: Mapping[str, int], stamp: str) -> bytes:
        checks = {"crc32": crcs} | ({STAMP_KEY: stamp} if stamp else {})
        facts = json.dumps({**self._facts, **checks}, separators=(",", ":"))
        metadata = {METADATA_KEY: facts}
        if self._facts.get("format_version", 1) > 1:
            metadata[METADATA_CRC_KEY] = facts_checksum(facts)
        header = {"__metadata__": metadata, **self._entries}
        return json.dumps(header, separators=(",", ":")).encode()
