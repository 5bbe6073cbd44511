"""Files and calls that the tests of `generate`, `batch` and `readout` share."""

import json

from hsdump.cli.main import main
from support.data import write_jsonl


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def chat(*texts):
    roles = ("user", "assistant")
    return [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]


def request(name, url="/v1/completions", **body):
    return {"custom_id": str(name), "method": "POST", "url": url, "body": body}


class Command:
    """Runs a command on in.jsonl and out.jsonl of one folder."""

    def __init__(self, folder):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.errors = folder / "out.errors.jsonl"

    def arguments(self, name, *flags):
        return [str(part) for part in (name, "-i", self.input, "-o", self.output, *flags)]

    def status(self, name, rows, *flags):
        if rows is not None:
            write_jsonl(self.input, rows)
        return main(self.arguments(name, *flags))

    def lines(self, name, rows, *flags):
        assert self.status(name, rows, "--overwrite", *flags) == 0
        return read_lines(self.output)
