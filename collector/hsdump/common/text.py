"""Reading the text of a user's file, and saying what is wrong with one that is YAML."""

import codecs
import itertools
import json
import re
from collections.abc import Iterable, Iterator

import yaml

_NO_BREAK_INDENT = re.compile(r"^ *(?:[\w-]+:|-)? *\xa0", re.MULTILINE)


def decode_chunks(chunks: Iterable[bytes], *, strict: bool = True) -> Iterator[str]:
    """Decode UTF-8, -16 or -32, with or without a BOM.

    Bytes that are no character raise UnicodeError or, unless `strict`, become lone surrogates.
    """
    chunks = iter(chunks)
    first = next(chunks, b"")
    encoding = json.detect_encoding(first)
    lenient = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    whole = itertools.chain([first], chunks)
    return codecs.iterdecode(whole, encoding, "strict" if strict else lenient)


def decode(data: bytes) -> str:
    return "".join(decode_chunks([data]))


def decode_yaml(data: bytes) -> str:
    """Decode a YAML file. YAML would silently take a no-break space for part of a key or value."""
    text = decode(data)
    if match := _NO_BREAK_INDENT.search(text):
        line = text.count("\n", 0, match.end()) + 1
        raise yaml.MarkedYAMLError(problem=f"line {line} has a no-break space; type a plain one")
    return text


def yaml_problem(error: yaml.MarkedYAMLError) -> str:
    """Say where and what the error is, without quoting the file: its line may hold an API key."""
    places = []
    for text, mark in (error.context, error.context_mark), (error.problem, error.problem_mark):
        if text and mark:
            places.append(f"{text} (line {mark.line + 1}, column {mark.column + 1})")
        elif text:
            places.append(text)
    return re.sub(r"(alias|tag|anchor|handle) (['\"]).*?\2", r"\1", ", ".join(places))
