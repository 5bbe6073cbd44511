"""However a file was saved, its rows are read. If it is broken, the row or the place is named."""

import bz2
import gzip
import json
import lzma
import pickle
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hsdump.common.errors import UsageError
from hsdump.prepare.rows import json_rows, records
from hsdump.prepare.rows.conversation import RowError
from hsdump.prepare.rows.sources import read_records
from hsdump.prepare.rows.text_stream import BrokenFileError

ROWS = [{"id": n, "text": f'é🥐 \u2028 ]}}, "{n}" \\', "turns": [{"id": "x"}]} for n in range(4)]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
LAYOUTS = {
    "lines": "\n".join(LINES) + "\n",
    "crlf_and_blanks": "\r\n \t\r\n" + "\r\n\r\n".join(LINES),
    "cr": "\r".join(LINES),
    "joined_with_boms": "\n\ufeff".join(LINES) + "\n\x1a",
    "array": json.dumps(ROWS),
    "indented_array": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "array_with_a_row_a_line": "[\n" + ",\n".join(LINES) + ",\n]\n",
    "indented_objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
}
COMPRESSORS = {
    "gzip": gzip.compress,
    "zstd": lambda raw: pa.compress(raw, "zstd", asbytes=True),
    "bzip2": bz2.compress,
    "xz": lzma.compress,
}


def loaded(record):
    try:
        return pickle.loads(pickle.dumps(record)).load()
    except RowError as error:
        return error.reason


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "rows"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        found = list(read_records(path))
        assert [record.row for record in found] == list(range(len(found)))
        return [loaded(record) for record in found]

    return read


def as_bytes(write, table, **options):
    sink = pa.BufferOutputStream()
    write(table, sink, **options)
    return sink.getvalue().to_pybytes()


def write_ipc(table, sink, *, opener):
    with opener(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_layouts_and_encodings(read, layout, encoding):
    assert read(LAYOUTS[layout].encode(encoding)) == ROWS


@pytest.mark.parametrize("content", ["", " \n\n", "\ufeff", "[]", "[\n]\n"])
def test_no_rows(read, content):
    assert read(content) == []


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.sampled_from(sorted(LAYOUTS)), st.integers(1, 90), st.integers(0, 700))
def test_any_chunk_size_and_any_cut(layout, size, cut):
    def rows(text):
        chunks = (text[at : at + size] for at in range(0, len(text), size))
        return [loaded(records.Record(0, row)) for row in json_rows.split_rows(chunks)]

    assert rows(LAYOUTS[layout]) == ROWS
    try:
        found = rows(LAYOUTS[layout][:cut])
    except BrokenFileError:
        assert "array" in layout or "indented" in layout
        return
    if "array" in layout:  # a cut array never passes for a whole one
        assert found in ([], ROWS)
    whole = [row for row in found if row != "bad_json"]
    assert whole == ROWS[: len(whole)]
    assert found[len(whole) :] in ([], ["bad_json"])


@pytest.mark.parametrize("first", ["[1, 2]", "[INFO] saved", "{", '{"a": 1,', '"text"', "null"])
def test_a_broken_first_line_does_not_change_how_the_rest_is_read(read, first):
    assert read(first + "\n" + LAYOUTS["lines"]) == ["bad_json", *ROWS]
    assert read(first + "\n42\n" + LAYOUTS["lines"]) == ["bad_json", "bad_json", *ROWS]


@pytest.mark.parametrize("layout", ["lines", "array", "indented_array"])
def test_remarks_around_the_rows_cost_no_row(read, layout):
    assert read(f"// exported\n{LAYOUTS[layout]}") == ["bad_json", *ROWS]
    assert read(f"```json\n{LAYOUTS[layout]}\n```\n") == ["bad_json", *ROWS, "bad_json"]


@pytest.mark.parametrize("broken", ['{"a": [1,]}', '{"a": oops}', "oops", "{'a': 1}"])
def test_a_broken_item_refuses_its_array(read, broken):
    with pytest.raises(UsageError, match=r"cannot use .*rows: line 1, column \d+: not JSON \("):
        read(f"[{LINES[0]}, {broken}, {LINES[1]}]")


def test_an_item_that_is_no_object_costs_only_its_row(read):
    assert read(f"[{LINES[0]}, 17, {LINES[1]}]") == [ROWS[0], "bad_json", ROWS[1]]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("lost", ['"', "]", ",", ":"])
def test_the_place_of_the_damage_is_the_one_that_json_gives(read, lost, indent):
    text = json.dumps(ROWS * 1000, indent=indent)  # several chunks
    at = text.index(lost, text.rindex('"x"' if lost == "]" else '"id": 1'))
    text = text[:at] + text[at + 1 :]
    with pytest.raises(json.JSONDecodeError) as expected:
        json.loads(text, strict=False)
    place = f"line {expected.value.lineno}, column {expected.value.colno}:"
    with pytest.raises(UsageError, match=place):
        read(text)


def test_a_cut_array_is_refused_even_between_items(read):
    with pytest.raises(UsageError, match=r"line 3, .* ends inside a JSON array"):
        read(f"[\n{LINES[0]},\n{LINES[1]}")


@pytest.mark.parametrize("name", COMPRESSORS)
def test_compression(read, name):
    compress = COMPRESSORS[name]
    raw = LAYOUTS["lines"].encode()
    assert read(compress(raw) + compress(raw)) == ROWS * 2
    with pytest.raises(UsageError, match=r"stopped at line \d+, as the file is cut or corrupt"):
        read(compress(raw) + compress(raw)[:12])


def test_a_wrong_checksum_refuses_the_file(read):
    packed = bytearray(gzip.compress(LAYOUTS["lines"].encode()))
    packed[-6] ^= 1
    with pytest.raises(UsageError, match="CRC check failed"):
        read(bytes(packed))


def nested(depth):
    return '{"a":' + "[" * depth + "]" * depth + "}"


def test_limits_cost_a_line_its_row_and_an_array_the_file(read):
    huge = '{"text": "' + "x" * (records.MAX_ROW_CHARS + 1) + '"}'
    for row, cause in (huge, "over 33,554,432 characters"), (nested(100_000), "too deep"):
        assert read("\n".join([LINES[0], row, LINES[1]])) == [ROWS[0], "too_large", ROWS[1]]
        with pytest.raises(UsageError, match=f"line 3, column 1: .*{cause}"):
            read(f"[\n{LINES[0]},\n{row}\n]")
    assert read(f"[{nested(64)}, {nested(63)}]") == ["too_large", json.loads(nested(63))]


@pytest.mark.parametrize("layout", ["{}", "[{}]"])
def test_reading_streams(tmp_path, layout):
    path = tmp_path / "rows"
    separator = "\n" if layout == "{}" else ","
    path.write_text(layout.format(separator.join([json.dumps({"text": "x" * 2000})] * 10_000)))
    tracemalloc.start()
    count = sum(1 for _ in read_records(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 10_000
    assert peak < path.stat().st_size / 2


def test_parquet_and_arrow(read):
    table = pa.Table.from_pylist(ROWS)
    assert read(as_bytes(pq.write_table, table)) == ROWS
    assert read(as_bytes(write_ipc, table, opener=pa.ipc.new_file)) == ROWS
    stream = as_bytes(write_ipc, table, opener=pa.ipc.new_stream)
    assert read(stream) == ROWS
    with pytest.raises(UsageError, match="cut or corrupt"):
        read(stream[:-40])


def test_arrow_adds_no_keys_to_a_tool_call(read):
    rows = [{"arguments": {"port": "Cork"}}, {"arguments": {"amount": 12}}]
    assert read(as_bytes(pq.write_table, pa.Table.from_pylist(rows))) == rows
    pairs = pa.array([[("port", "Cork")]], pa.map_(pa.string(), pa.string()))
    assert read(as_bytes(pq.write_table, pa.table({"arguments": pairs}))) == rows[:1]


@pytest.mark.slow  # the quick tier also runs on an old datasets, which cannot write such a file
def test_fields_of_mixed_types_as_datasets_stores_them(read):
    import datasets

    rows = [{"turns": [{"content": "Why?"}, {"content": [{"text": "So.", "meant": None}]}]}]
    table = datasets.Dataset.from_list(rows, on_mixed_types="use_json").data.table
    assert read(as_bytes(pq.write_table, table)) == rows
    assert read(as_bytes(write_ipc, table, opener=pa.ipc.new_stream)) == rows


def test_a_damaged_row_group_costs_only_its_rows(read):
    raw = as_bytes(pq.write_table, pa.Table.from_pylist(ROWS), row_group_size=2)
    assert read(raw[:4] + b"\xff" * 30 + raw[34:]) == ["bad_json", "bad_json", *ROWS[2:]]
    with pytest.raises(UsageError, match="cut or corrupt"):
        read(raw[:-20])
