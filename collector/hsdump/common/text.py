"""Bytes to text, for every file that a user gives: UTF-8, -16 or -32, with or without a BOM."""

import codecs
import itertools
import json
import re
from collections.abc import Iterable, Iterator

import yaml


def yaml_problem(error: yaml.MarkedYAMLError) -> str:
    """Where and what, but nothing that the file says: the faulty line may hold a key."""
    found = (error.context, error.context_mark), (error.problem, error.problem_mark)
    places = (
        text + (f" (line {mark.line + 1}, column {mark.column + 1})" if mark else "")
        for text, mark in found
        if text
    )
    return re.sub(r"(alias|tag|anchor|handle) (['\"]).*?\2", r"\1", ", ".join(places))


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
