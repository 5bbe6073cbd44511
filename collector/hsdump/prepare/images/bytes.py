"""Reading an image from a path, URL or the row itself, and decoding it, within size limits."""

import base64
import contextlib
import http.client
import io
import math
import os
import time
import urllib.request
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import xxhash

from hsdump.common.errors import first_line
from hsdump.common.outages import is_file, raise_if_outage
from hsdump.prepare.rows.conversation import (
    Chat,
    ImageSource,
    LoadedImage,
    RowError,
    Tokens,
    bad_image,
)
from hsdump.prepare.rows.options import ImageOptions

WithImages = TypeVar("WithImages", bound=Chat | Tokens)

MAX_BYTES = 20 * 2**20
MAX_PIXELS = 50_000_000
MAX_ROW_PIXELS = 178_956_970  # what vLLM decodes for one request, at four bytes each
FETCH_SECONDS = 30
# Not all that Pillow knows: some of its readers start other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_BASE64_STARTS = ("/9j/", "iVBORw0KGgo", "UklGR", "R0lGOD")
_MAX_NAME_CHARS = 200
_MAX_CACHED_SIZES = 4096


def image_hash(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def is_path(source: ImageSource) -> bool:
    return isinstance(source, str) and not (_is_base64(source) or is_url(source))


def name_of(source: ImageSource) -> str:
    """Name an image for a message. A URL's login and query are left out, as they may be keys."""
    if isinstance(source, bytes) or _is_base64(source):
        return "an image in the row"
    if is_url(source):
        scheme, _, rest = source.partition("?")[0].partition("://")
        source = f"{scheme}://{rest.rpartition('@')[2]}"
    return f"the image {source[:_MAX_NAME_CHARS]!r}"


def find_file(source: str, folders: Sequence[Path]) -> str:
    """Return an image's real path, from the first of these folders that has it inside."""
    try:
        name = unquote(urlsplit(source).path) if source.startswith("file://") else source
        roots = [os.path.realpath(folder) for folder in folders]
        spellings = dict.fromkeys([name, name.replace("\\", "/")])  # rows written on Windows
        paths = [os.path.realpath(os.path.join(r, n)) for n in spellings for r in roots]
    except ValueError as error:
        raise bad_image(f"{name_of(source)} is no path ({error}); mend the row") from None
    inside = [path for path in paths if any(map(Path(path).is_relative_to, roots))]
    if not inside:
        raise bad_image(
            f"{name_of(source)} lies outside {roots[-1]}; name a folder that holds it with "
            "--image-root"
        )
    found = next(filter(is_file, inside), None)
    if not found:
        raise bad_image(
            f"{name_of(source)} is not in {' or '.join(roots)}; name its folder with --image-root, "
            "or put it there and touch the input file"
        )
    return found


def read_file(path: str) -> bytes:
    try:
        if not is_file(path):  # a pipe would never end
            raise bad_image(f"{name_of(path)} is missing; put it back")
        with open(path, "rb") as file:
            check_bytes(path, os.fstat(file.fileno()).st_size)
            return file.read()
    except OSError as error:
        raise_if_outage(error, path)
        raise bad_image(f"{name_of(path)} cannot be read ({error.strerror}); mend that") from None


def read_inline(source: ImageSource, *, may_fetch: bool) -> bytes:
    """Return the bytes of an image that is given as bytes, as base64 or as a URL."""
    if isinstance(source, bytes):
        data = source
    elif is_url(source):
        data = _fetch(source, may_fetch)
    else:
        try:
            data = base64.b64decode(source.rpartition(",")[2] + "==")
        except ValueError:
            raise bad_image(f"{name_of(source)} is not base64; mend the row") from None
    check_bytes(source, len(data))
    return data


def open_image(data: bytes, name: str) -> Any:
    """Open an image with Pillow and check its size, reading only its header."""
    from PIL import Image

    with _decoding(name):
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
    return image


def decode_image(data: bytes, name: str) -> Any:
    """Decode an image as vLLM does: upright, in RGB, and on white where it was transparent."""
    from PIL import Image, ImageOps

    image = open_image(data, name)
    with _decoding(name):
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "RGB" or not image.has_transparency_data:
            return image.convert("RGB")
        white, layer = Image.new("RGB", image.size, "white"), image.convert("RGBA")
        white.paste(layer, mask=layer)
        return white


@contextlib.contextmanager
def _decoding(name: str) -> Iterator[None]:
    from PIL import Image

    try:
        yield
    except Image.DecompressionBombError:
        raise bad_image(f"{name} has over {MAX_PIXELS:,} pixels; scale it down") from None
    except Image.UnidentifiedImageError:
        raise _broken(name, f"it is none of {', '.join(_FORMATS)}") from None
    except Exception as error:  # each format's reader raises its own kinds
        raise _broken(name, first_line(error)) from None


def _broken(name: str, cause: str) -> RowError:
    return bad_image(f"{name} cannot be decoded ({cause}); replace it and touch the input file")


def _is_base64(source: str) -> bool:
    return source.startswith("data:") or (source.startswith(_BASE64_STARTS) and "." not in source)


def is_url(source: str) -> bool:
    return source[:8].lower().startswith(("http://", "https://"))


def check_bytes(source: ImageSource, size: int) -> None:
    if size > MAX_BYTES:
        raise bad_image(f"{name_of(source)} has over {MAX_BYTES:,} bytes; save it smaller")


def _fetch(url: str, may_fetch: bool) -> bytes:
    if not may_fetch:
        raise bad_image(f"{name_of(url)} is remote; download it, or run with --fetch-images")
    data, deadline = bytearray(), time.monotonic() + FETCH_SECONDS
    try:
        with urllib.request.urlopen(url, timeout=FETCH_SECONDS) as reply:
            while len(data) <= MAX_BYTES and (chunk := reply.read1(2**20)):
                data += chunk
                if time.monotonic() > deadline:
                    raise TimeoutError
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", type(error).__name__)  # its text may quote the URL
        raise bad_image(f"{name_of(url)} cannot be fetched ({cause}); download it") from None
    return bytes(data)


class ImageLoader:
    """Reads and checks the images of rows. It holds one image's pixels at a time."""

    def __init__(self, options: ImageOptions) -> None:
        self._options = options
        self._sizes: dict[str, tuple[int, int]] = {}  # by hash, as many rows may share an image

    def load(self, row: WithImages, input_file: Path) -> WithImages:
        folders = list(filter(None, [self._options.image_root, input_file.parent]))
        images, num_pixels = [], 0
        for source in row.image_sources:
            images.append(self._load(source, folders))
            num_pixels += math.prod(images[-1].size)
            if num_pixels > MAX_ROW_PIXELS:
                raise bad_image(
                    f"its images have over {MAX_ROW_PIXELS:,} pixels together, which is all that "
                    "vLLM decodes for one request; scale them down, or split the row"
                )
        return replace(row, images=tuple(images), image_sources=())

    def _load(self, source: ImageSource, folders: list[Path]) -> LoadedImage:
        path = find_file(str(source), folders) if is_path(source) else None
        may_fetch = self._options.fetch_images
        data = read_file(path) if path else read_inline(source, may_fetch=may_fetch)
        digest = image_hash(data)
        if digest not in self._sizes:
            if len(self._sizes) >= _MAX_CACHED_SIZES:
                self._sizes.clear()
            self._sizes[digest] = decode_image(data, name_of(source)).size
        return LoadedImage(digest, len(data), self._sizes[digest], path)
