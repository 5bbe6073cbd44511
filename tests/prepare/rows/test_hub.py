"""Datasets on a stand-in for the Hub, which counts the bytes that it sends."""

import gzip
import hashlib
import json
import os
import random
import subprocess
import sys
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from aiohttp import web

from support.servers import serve_app

COMMIT = "c0" * 20
CARD = """---
configs:
- {config_name: filtered, data_files: "*.pq.parquet", filters: [[id, ">", 2]]}
- {config_name: lines, data_files: "*.jsonl"}
- {config_name: packed, data_files: "*.gz"}
- {config_name: table, data_files: "*.parquet"}
---
"""
PROGRAM = """
import json, sys
import datasets
from hsdump.prepare.rows.options import InputOptions
from hsdump.prepare.rows.sources import find_sources

datasets.config.USE_PARQUET_EXPORT = False  # it would ask another host
for config, limit in json.loads(sys.argv[1]):
    options = InputOptions(input_file="some/rows", dataset_config=config)
    (source,), (again,) = (find_sources(options, limit) for _ in range(2))
    assert source.fingerprint == again.fingerprint
    print(json.dumps([record.load()["id"] for record in source.records(checked=True)]))
"""


def hub(files, sent):
    def entry(name):
        oid = hashlib.sha1(files[name]).hexdigest()
        return {"type": "file", "path": name, "size": len(files[name]), "oid": oid}

    async def info(request):
        siblings = [{"rfilename": name} for name in files]
        return web.json_response({"id": "some/rows", "sha": COMMIT, "siblings": siblings})

    async def tree(request):
        return web.json_response(list(map(entry, files)))

    async def paths_info(request):
        names = (await request.post()).getall("paths")
        return web.json_response([entry(name) for name in names if name in files])

    async def resolve(request):
        name, headers = request.match_info["name"], {"X-Repo-Commit": COMMIT}
        if name not in files:
            return web.Response(status=404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        data = files[name][request.http_range]
        sent[name] += len(data) * (request.method == "GET")
        status = 206 if "Range" in request.headers else 200
        return web.Response(
            body=data, status=status, headers=headers | {"ETag": entry(name)["oid"]}
        )

    app, api = web.Application(), "/api/datasets/some/rows"
    app.add_routes([web.get(api, info), web.get(api + "/revision/{any}", info)])
    app.add_routes(
        [web.get(api + "/tree/{any}", tree), web.post(api + "/paths-info/{any}", paths_info)]
    )
    app.add_routes([web.get("/datasets/some/rows/resolve/{any}/{name}", resolve)])
    return app


def parquet(rows):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows), sink, row_group_size=200, compression="none")
    return sink.getvalue().to_pybytes()


@pytest.mark.slow
def test_a_limit_downloads_only_the_start_of_a_dataset(tmp_path):
    rng = random.Random(0)
    rows = [{"id": n, "text": rng.randbytes(5000).hex()} for n in range(3000)]
    lines = [json.dumps(row).encode() + b"\n" for row in rows]
    files = {"README.md": CARD.encode(), "a.jsonl": b"".join(lines[:4])}
    files |= {"b.jsonl": b"".join(lines[4:]), "c.jsonl": lines[0]}
    files |= {"a.jsonl.gz": gzip.compress(b"".join(lines), 0), "a.parquet": parquet(rows)}
    files |= {f"p{n}.pq.parquet": parquet(rows[8 * n : 8 * n + 8]) for n in range(4)}
    cases, sent = [("lines", 10), ("packed", 10), ("table", 10), ("filtered", 10)], Counter()
    with serve_app(hub(files, sent)) as url:
        own = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path), "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        others = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "TRANSFORMERS"))}
        env = others | own | {"HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}
        command = [sys.executable, "-c", PROGRAM, json.dumps(cases)]
        output = subprocess.check_output(command, env=env, cwd=tmp_path)
    assert list(map(json.loads, output.splitlines())) == [[*range(10)]] * 3 + [[*range(3, 13)]]
    assert not any(sent[name] for name in ("c.jsonl", "p2.pq.parquet", "p3.pq.parquet"))
    for name in ("b.jsonl", "a.jsonl.gz", "a.parquet"):
        assert 0 < sent[name] < len(files[name]) / 2, sent
