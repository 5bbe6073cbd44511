"""Calling the command line in this process, and looking at what it left."""

import json
from dataclasses import dataclass

from hsdump.cli.main import main
from support.watching import snapshot


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def errors(self):
        return [line for line in self.err.splitlines() if "error: " in line]


def call(capsys, *args):
    capsys.readouterr()
    status = main([str(arg) for arg in args])
    return Outcome(status, *capsys.readouterr())


def row_statuses(capsys, root):
    rows = map(json.loads, call(capsys, "status", root, "--rows").out.splitlines())
    return {row["id"]: (row["status"], row["reason"]) for row in rows}


def state_files(root):
    """Each committed file of states, with what would show a rewrite."""
    return snapshot(root, "shards/*", "*.pt")
