"""However a CSV or TSV file was saved, it gives its rows, or says what is wrong with them."""

import gzip

import pytest

from hsdump.common.errors import UsageError
from hsdump.prepare.rows.conversation import RowError
from hsdump.prepare.rows.options import InputOptions
from hsdump.prepare.rows.sources import find_sources

ROWS = [
    {"prompt": "Price?", "response": "1.50"},
    {"prompt": 'Say "a, b; c"', "response": "One.\nTwo é."},
    {"prompt": "Empty?", "response": "None"},
]
CLEAN = 'prompt,response\nPrice?,1.50\n"Say ""a, b; c""","One.\nTwo é."\nEmpty?,None\n'


def separated(separator):
    return CLEAN.replace("a, b", "\0").replace(",", separator).replace("\0", "a, b")


@pytest.fixture
def read(tmp_path):
    def loaded(record):
        try:
            return record.load()
        except RowError as error:
            return str(error)

    def read(content, name="rows.csv", **flags):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        (source,) = find_sources(InputOptions(input_file=tmp_path, **flags))
        records = list(source.records())
        assert [record.row for record in records] == list(range(len(records)))
        return list(map(loaded, records))

    return read


@pytest.mark.parametrize(
    "content",
    [
        *map(separated, [",", ";", "\t", "|", ", "]),
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r")),
        gzip.compress(CLEAN.encode()),
        CLEAN.rstrip(),
        CLEAN + "\x1a",
        "sep=;\n" + separated(";"),
        "Answers, as of May\n\n" + CLEAN,
        "\n,\n" + CLEAN.replace("Empty", "\n , \nEmpty") + ",\n",
        CLEAN.replace("Empty", "\ufeffprompt,response\nEmpty"),
        CLEAN.replace("response", " response ,").replace("1.50", "1.50,,"),
    ],
    ids=range(17),
)
def test_ordinary_variants_read_as_the_clean_file(read, content):
    assert read(content) == ROWS


def test_the_content_decides_the_separator_and_whether_it_is_a_table(read):
    assert read(CLEAN, "rows.TSV") == ROWS
    assert read('{"id": 1}\n', "rows.TSV") == [{"id": 1}]


def test_a_flag_names_the_header_below_a_title(read, capsys):
    assert read("Quiz\nQ;A\nWhy?;So.\n", prompt_column="q") == [{"Q": "Why?", "A": "So."}]
    assert "the header is on line 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "cause"),
    [("a,b,c", "3 cells under a header of 2"), ("a", "1 cells"), ('a,"b" c', "double each quote")],
)
def test_a_broken_record_costs_only_itself(read, line, cause):
    first, broken, *rest = read(CLEAN.replace("1.50\n", f"1.50\n{line}\n"))
    assert [first, *rest] == ROWS
    assert broken.startswith("bad_csv: line 3: ") and cause in broken


def test_a_lost_quote_or_a_cut_refuses_the_file(read):
    for rest, cause in ("c,d", "unexpected end"), ('c,"d"\ne,f', "',' expected"):
        with pytest.raises(UsageError, match=f"lines 6 to 7: {cause}"):
            read(CLEAN + 'a,"b\n' + rest)
    with pytest.raises(UsageError, match="cut or corrupt"):
        read(gzip.compress(CLEAN.encode())[:-12])


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("inner", ",;\t|")
@pytest.mark.parametrize("num_lines", [1, 30])
def test_a_line_inside_a_cell_is_never_the_header(read, separator, inner, num_lines):
    table = "Sum this:\n" + "id,input,output\n".replace(",", inner) * num_lines + "Thanks."
    content = f'Title\nprompt{separator}response\nHi{separator}"{table}"\nWhy?{separator}So.\n'
    assert read(content) == [
        {"prompt": "Hi", "response": table},
        {"prompt": "Why?", "response": "So."},
    ]


def test_a_header_cell_may_have_a_line_break(read):
    assert read('text,"Notes\n(optional)"\nHi,no\n') == [{"text": "Hi", "Notes\n(optional)": "no"}]


def test_a_column_that_is_there_twice_is_refused(read):
    with pytest.raises(UsageError, match="'prompt' twice"):
        read("prompt,Prompt,response\na,b,c\n")


def test_a_long_cell(read):
    assert read(f"text\n{'x' * 200_000}\n") == [{"text": "x" * 200_000}]
