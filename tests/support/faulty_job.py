"""A dump through the stand-in server."""

import torch

import hsdump
from support.commands import call
from support.data import token_rows, write_jsonl
from support.faulty_server import LAYERS, FaultyServer, expected_states
from support.models import tiny_model
from support.servers import serve_app

ROWS = token_rows(12)


class Job:
    def __init__(self, folder, capsys, stack):
        self.folder, self.root, self.capsys, self.stack = folder, folder / "dump", capsys, stack
        self.urls = []

    def serve(self, **faults):
        server = FaultyServer(tiny_model(), self.folder / "channel" / "default", **faults)
        url = self.stack.enter_context(serve_app(server.app(), handler_cancellation=True))
        self.urls += ["--base-url", f"{url}/v1"]
        return server

    def run(self, *flags, rows=ROWS):
        return call(
            self.capsys,
            *("run", "--model", tiny_model(), "--output-dir", self.root, "--shard-size", "128KiB"),
            *("--input-file", write_jsonl(self.folder / "rows.jsonl", rows), "--engine", "vllm"),
            *("--channel-dir", self.folder / "channel", *self.urls, *flags),
        )

    def assert_holds(self, rows):
        items = list(hsdump.open(self.root))
        assert [item["conversation_id"] for item in items] == [row["id"] for row in rows]
        for item, row in zip(items, rows, strict=True):
            expected = torch.stack([expected_states(row["input_ids"], k) for k in LAYERS], 1)
            assert torch.equal(item["aux_hidden_states"], expected)
