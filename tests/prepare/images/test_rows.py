"""Rows with images, as people have them, and each way in which an image can be bad."""

import base64
import gzip
import io
import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from aiohttp import web
from PIL import Image

from hsdump.prepare.images import bytes as image_bytes
from hsdump.prepare.images.bytes import ImageLoader, decode_image, image_hash
from hsdump.prepare.images.planned import RowFinder
from hsdump.prepare.rows.conversation import IMAGE_MARK, RowError
from hsdump.prepare.rows.options import ImageOptions, InputOptions
from hsdump.prepare.rows.records import Record
from hsdump.prepare.rows.rows import parse_row
from hsdump.prepare.rows.sources import read_records
from support.images import data_url, picture
from support.servers import serve_app

ONE, TWO = picture(1), picture(2, kind="JPEG")
BARE = base64.b64encode(ONE).decode()
ANSWER = {"role": "assistant", "content": "Blocks."}
WHAT = {"type": "text", "text": "What?"}


def asking(content, **columns):
    return {"messages": [{"role": "user", "content": content}, ANSWER]} | columns


@pytest.fixture
def load(tmp_path):
    (tmp_path / "in" / "sub").mkdir(parents=True)
    (tmp_path / "in" / "sub" / "one é.png").write_bytes(ONE)
    (tmp_path / "in" / "two.jpg").write_bytes(TWO)
    (tmp_path / "outside.png").write_bytes(ONE)

    def load(row, **options):
        chat = parse_row(Record(0, row).load(), InputOptions(input_file="x"), takes_images=True)
        return ImageLoader(ImageOptions(**options)).load(chat, tmp_path / "in" / "rows.jsonl")

    return load


def refusal(load, row, **options):
    with pytest.raises(RowError) as caught:
        load(row, **options)
    return caught.value


def texts(chat):
    return [message["content"].replace(IMAGE_MARK, "#") for message in chat.messages]


@pytest.mark.parametrize(
    "row",
    [
        asking([{"type": "image_url", "image_url": {"url": data_url(ONE), "detail": "low"}}, WHAT]),
        asking([{"type": "image_url", "image_url": "sub/one é.png"}, WHAT]),
        asking([{"type": "input_image", "image_url": data_url(ONE)}, WHAT]),
        asking([{"type": "image", "image": "./sub\\one é.png", "text": None}, WHAT]),
        asking([{"type": "image", "source": {"type": "base64", "data": BARE}}, WHAT]),
        asking([{"image": "sub/one é.png"}, {"text": "What?"}]),
        asking([{"type": "image", "index": 0}, WHAT], images=[{"bytes": ONE, "path": "gone.png"}]),
        asking("<image>\nWhat?", image={"bytes": None, "path": "sub/one é.png"}),
        asking("<image>\nWhat?", Images='["sub/one é.png"]'),
        asking("<image>\nWhat?", image=ONE),
        asking("<image>\nWhat?", image=ONE, image_url="https://example.com/one.png"),
        {"messages": [{"role": "user", "content": "What?", "images": [BARE]}, ANSWER]},
        {"prompt": "<image>\nWhat?", "response": "Blocks.", "image": " sub/one é.png "},
        {
            "image": "sub/one é.png",
            "conversations": [
                {"from": "human", "value": "<image>\nWhat?"},
                {"from": "gpt", "value": "Blocks."},
            ],
        },
    ],
)
def test_every_form_gives_the_same_chat(load, row):
    chat = load(row)
    assert chat.messages == [{"role": "user", "content": f"{IMAGE_MARK}\nWhat?"}, ANSWER]
    assert [(i.hash, i.size) for i in chat.images] == [(image_hash(ONE), (96, 64))]
    assert chat.notes == ()


def test_images_in_any_turn_keep_the_order_of_the_text(load):
    result = {"type": "tool_result", "content": [{"type": "image", "image": data_url(picture(3))}]}
    row = {
        "system": "Like <image>",
        "history": [["Was <image> blue?", "No."]],
        "prompt": [result, {"type": "image"}, {"type": "image", "image": data_url(picture(4))}],
        "response": "See <image>",
        "images": ["two.jpg", picture(5), picture(6), picture(7)],
    }
    chat = load(row)
    assert texts(chat) == ["Like #", "Was # blue?", "No.", "#", "#\n#", "See #"]
    wanted = [TWO, *map(picture, (5, 3, 6, 4, 7))]
    assert [image.hash for image in chat.images] == list(map(image_hash, wanted))
    assert chat.up_to(2).images == chat.images[:2]


def test_a_placeholder_is_text_in_a_row_that_has_no_column_of_images(load):
    chat = load(asking("What does <image> do in SVG?"))
    assert (texts(chat)[0], chat.images) == ("What does <image> do in SVG?", ())


def test_what_would_change_an_image_and_is_not_used_is_reported(load):
    part = {"type": "image", "image": "two.jpg", "max_pixels": 4096}
    assert load(asking([part, WHAT])).notes == ("unused:turn.content.max_pixels",)


@pytest.mark.parametrize(
    ("row", "said"),
    [
        (asking("<image>", image="none.png"), "'none.png' is not in"),
        (asking("<image>", image="sub"), "'sub' is not in"),
        (asking("<image>", image="a\0b"), "is no path"),
        (asking("<image>", image="../outside.png"), "lies outside"),
        (asking("<image>", image=__file__), "lies outside"),
        (asking("<image>", image=f"file://{__file__}"), "lies outside"),
        (asking("<image>", image=ONE[:-60]), "cannot be decoded"),
        (asking("<image>", image=b"%!PS-Adobe-3.0 EPSF-3.0"), "none of JPEG"),
        (asking("<image>", image="data:image/png;base64,é"), "not base64"),
        (asking("<image>", image=7), "give a path"),
        (asking("<image><image>", image="two.jpg"), "1 image(s) for 2 placeholder(s)"),
        (asking("What?", image="two.jpg"), "1 image(s) for 0 placeholder(s)"),
        (asking("<image>", image=None), "0 image(s) for 1 placeholder(s)"),
        (asking("<image>", images=[]), "0 image(s) for 1 placeholder(s)"),
        (asking([{"type": "image"}, WHAT]), "0 image(s) for 1 placeholder(s)"),
        (asking("<image>" * 257, images=["two.jpg"] * 257), "limit of 256"),
    ],
)
def test_a_bad_image_is_named(load, row, said):
    error = refusal(load, row)
    assert (error.reason, error.status) == ("bad_image", "invalid") and said in error.detail


@pytest.mark.parametrize(
    "row",
    [
        asking("<image>", image="two.jpg", video="a.mp4"),
        asking([{"type": "input_audio", "input_audio": {"data": "AAAA"}}, WHAT]),
        {"text": "<image> Blocks.", "image": "two.jpg"},
    ],
)
def test_other_media_are_still_left_out(load, row):
    assert refusal(load, row).reason == "unsupported_content"


def test_an_image_in_the_reasoning_is_not_blamed_on_the_model(load):
    answer = ANSWER | {"reasoning": [{"type": "image", "image": "two.jpg"}]}
    row = {"messages": [{"role": "user", "content": "What?"}, answer]}
    assert "an image in its reasoning; move it" in refusal(load, row).detail


def test_a_link_counts_where_it_leads_and_a_root_lets_it(load, tmp_path):
    (tmp_path / "in" / "link.png").symlink_to(tmp_path / "outside.png")
    os.mkfifo(tmp_path / "in" / "pipe.png")
    assert "--image-root" in refusal(load, asking("<image>", image="link.png")).detail
    assert "is not in" in refusal(load, asking("<image>", image="pipe.png")).detail
    for name in "link.png", "../outside.png", "outside.png":
        (image,) = load(asking("<image>", image=name), image_root=tmp_path).images
        assert image.path == str((tmp_path / "outside.png").resolve())


def test_limits_are_checked_before_decoding(load, tmp_path, monkeypatch):
    Image.new("1", (8000, 8000)).save(wide := io.BytesIO(), "PNG")
    with (tmp_path / "in" / "huge.png").open("wb") as file:
        file.truncate(image_bytes.MAX_BYTES + 1)
    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", lambda _: pytest.fail("it was decoded"))
    assert "50,000,000 pixels" in refusal(load, asking("<image>", image=wide.getvalue())).detail
    assert "20,971,520 bytes" in refusal(load, asking("<image>", image="huge.png")).detail


def test_a_row_has_no_more_pixels_than_vllm_decodes_for_a_request(load):
    Image.new("1", (2000, 2000)).save(page := io.BytesIO(), "PNG")
    fitting, over = (asking("<image>" * n, images=[page.getvalue()] * n) for n in (44, 45))
    assert len(load(fitting).images) == 44
    assert "178,956,970 pixels together" in refusal(load, over).detail


def test_a_url_is_fetched_only_when_allowed_and_its_query_is_never_shown(load):
    asked = []

    async def serve(request):
        asked.append(name := request.match_info["name"])
        bodies = {"one": ONE, "huge": bytes(image_bytes.MAX_BYTES + 2**21)}
        return web.Response(body=bodies.get(name), status=200 if name in bodies else 404)

    app = web.Application()
    app.router.add_get("/{name}", serve)
    with serve_app(app) as url:
        rows = {n: asking("<image>", image=f"{url}/{n}?key=secret") for n in ("one", "huge", "no")}
        errors = [refusal(load, rows["one"])]
        assert not asked
        assert load(rows["one"], fetch_images=True).images[0].hash == image_hash(ONE)
        errors += [refusal(load, rows[name], fetch_images=True) for name in ("huge", "no")]
    for error, said in zip(errors, ["--fetch-images", "bytes", "Not Found"], strict=True):
        assert said in error.detail and "secret" not in error.detail


@pytest.mark.slow  # it imports vLLM
@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        ("RGBA", "PNG", {}),
        ("LA", "PNG", {}),
        ("P", "GIF", {"transparency": 0}),
        ("RGB", "PNG", {"transparency": (0, 0, 0)}),
        ("CMYK", "JPEG", {}),
        ("I;16", "TIFF", {}),
        ("RGB", "WEBP", {"exif": "turned"}),
    ],
)
def test_pixels_are_those_that_vllm_decodes(mode, kind, options):
    from vllm.multimodal.media.image import ImageMediaIO

    (exif := Image.Exif())[0x0112] = 6
    data = picture(
        1, kind=kind, mode=mode, **options | ({"exif": exif} if "exif" in options else {})
    )
    ours, theirs = decode_image(data, "it"), ImageMediaIO().load_bytes(data).media
    assert (ours.size, ours.tobytes()) == (theirs.size, theirs.tobytes())


_TEXT_FILES = "plain.jsonl", "broken.jsonl", "wide.jsonl", "rows.jsonl.gz", "rows.json"


def _write(path, rows):
    lines, table = "".join(json.dumps(row) + "\r\n\n" for row in rows), pa.Table.from_pylist(rows)
    if path.suffix == ".parquet":
        return pq.write_table(table, path, row_group_size=70)
    if path.suffix in (".arrow", ".feather"):
        new = pa.ipc.new_stream if path.suffix == ".arrow" else pa.ipc.new_file
        with new(str(path), table.schema) as writer:
            return writer.write_table(table, max_chunksize=70)
    contents = {
        "plain.jsonl": lines.encode(),
        "broken.jsonl": lines.replace('{"n": 90}', "\xa0\n{broken").encode(),
        "wide.jsonl": lines.encode("utf-16"),
        "rows.jsonl.gz": gzip.compress(lines.encode()),
        "rows.json": json.dumps(rows, indent=1).encode(),
    }
    path.write_bytes(contents[path.name])


@pytest.mark.parametrize(
    "name",
    [*_TEXT_FILES, "a.parquet", "a.arrow", "a.feather"],
)
def test_rows_are_found_again_in_any_order(tmp_path, name):
    _write(tmp_path / name, [{"n": number} for number in range(200)])
    records, finder = list(read_records(tmp_path / name)), RowFinder(tmp_path / name, ())
    for rows in [150, 199], [0, 1, 69, 70, 140], [91], [89], [198, 200]:
        found = [Record(0, payload).load() for payload in finder.payloads(rows)]
        assert found == [records[row].load() for row in rows if row < 200]
