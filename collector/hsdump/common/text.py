"""Bytes to text, for every file that a user gives: UTF-8, -16 or -32, with or without a BOM."""

import codecs
import itertools
import json
from collections.abc import Iterable, Iterator


def decode_chunks(chunks: Iterable[bytes], *, strict: bool = True) -> Iterator[str]:
    """Raises UnicodeError. Unless `strict`, what is no character becomes a lone surrogate."""
    chunks = iter(chunks)
    first = next(chunks, b"")
    encoding = json.detect_encoding(first)
    lenient = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    whole = itertools.chain([first], chunks)
    return codecs.iterdecode(whole, encoding, "strict" if strict else lenient)


def decode(data: bytes) -> str:
    return "".join(decode_chunks([data]))
