"""Every fixture row, read from each kind of file, against `expected.jsonl`."""

import functools
import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hsdump.prepare.rows.conversation import RowError
from hsdump.prepare.rows.options import InputOptions
from hsdump.prepare.rows.rows import parse_row, row_id
from hsdump.prepare.rows.sources import read_records
from support.masks import FIXTURES, TRL_TEMPLATES, make_encoder, runs
from support.models import SMOL

EXPECTED = [json.loads(line) for line in (FIXTURES / "expected.jsonl").read_bytes().splitlines()]
FILES = sorted({row["file"] for row in EXPECTED})
MIXED_TYPES = ("bad_rows", "content_parts", "ids", "reasoning_qwen3", "tools_")


@functools.cache
def encoder_for(model, template):
    return make_encoder(model, max_seq_len=512, chat_template=template and TRL_TEMPLATES / template)


def expectations(name):
    rows = [row for row in EXPECTED if row["file"] == name]
    return rows, encoder_for(rows[0].get("model", SMOL), rows[0].get("template"))


def outcomes(path, encoder):
    options = InputOptions(input_file=path)
    for record in read_records(path):
        id_ = None
        try:
            data = record.load()
            id_ = row_id(data, options)
            [result] = encoder.encode([parse_row(data, options)])
        except RowError as error:
            result = error
        if isinstance(result, RowError):
            yield record.row, id_, result.status, result.reason, None, None
        else:
            yield record.row, id_, "ok", None, result.input_ids.tolist(), result.loss_mask.tolist()


def test_the_fixtures_are_all_there():
    assert (len(EXPECTED), len(FILES)) == (82, 15)


@pytest.mark.parametrize("name", FILES)
def test_status_id_and_mask(name):
    rows, encoder = expectations(name)
    for want, got in zip(rows, outcomes(FIXTURES / name, encoder), strict=True):
        if want["reason"] == "duplicate_id":  # only the planner sees rows side by side
            want = want | {"status": "ok", "reason": None}
        assert got[:4] == (want["row"], want["id"], want["status"], want["reason"])
        if want["status"] != "ok":
            continue
        rest = under = "\0".join(runs(encoder.tokenizer, *got[4:]))
        outside = "\0".join(runs(encoder.tokenizer, *got[4:], value=0))
        for text in want["trained"]:
            assert text in rest
            rest = rest.partition(text)[2]
        for text in want["untrained"]:
            assert text in outside
            assert text not in under


@pytest.mark.parametrize("name", FILES)
def test_compressed_and_parquet_forms_agree(name, tmp_path):
    _, encoder = expectations(name)
    raw = (FIXTURES / name).read_bytes()
    (tmp_path / "rows.gz").write_bytes(gzip.compress(raw))
    (tmp_path / "rows.zst").write_bytes(pa.compress(raw, "zstd", asbytes=True))
    if not name.startswith(MIXED_TYPES):
        lines = [line for line in raw.splitlines() if line.strip()]
        rows = json.loads(raw) if name.endswith(".json") else [json.loads(x) for x in lines]
        keys = dict.fromkeys(key for row in rows for key in row)
        table = pa.table({key: [row.get(key) for row in rows] for key in keys})
        pq.write_table(table, tmp_path / "rows.parquet")
    plain = list(outcomes(FIXTURES / name, encoder))
    for path in tmp_path.iterdir():
        assert list(outcomes(path, encoder)) == plain, path.name
