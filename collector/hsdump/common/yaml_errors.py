"""Saying what is wrong with a YAML file."""

import re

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
