"""Reading and decoding a row's images when it is planned, so that a bad one costs no GPU time."""

from dataclasses import replace
from pathlib import Path

from hsdump.prepare.images.bytes import (
    decode_image,
    find_file,
    image_hash,
    is_path,
    name_of,
    read_file,
    read_inline,
)
from hsdump.prepare.rows.conversation import Chat, ImageSource, LoadedImage
from hsdump.prepare.rows.options import ImageOptions

_REMEMBERED = 4096


class ImageLoader:
    """It holds one image's pixels at a time."""

    def __init__(self, options: ImageOptions) -> None:
        self._options = options
        self._sizes: dict[str, tuple[int, int]] = {}  # by hash, for the next question about it

    def load(self, chat: Chat, input_file: Path) -> Chat:
        folders = list(filter(None, [self._options.image_root, input_file.parent]))
        images = tuple(self._load(source, folders) for source in chat.image_sources)
        return replace(chat, images=images, image_sources=())

    def _load(self, source: ImageSource, folders: list[Path]) -> LoadedImage:
        path = find_file(str(source), folders) if is_path(source) else None
        may_fetch = self._options.fetch_images
        data = read_file(path) if path else read_inline(source, may_fetch=may_fetch)
        if (digest := image_hash(data)) not in self._sizes:
            if len(self._sizes) >= _REMEMBERED:
                self._sizes.clear()
            self._sizes[digest] = decode_image(data, name_of(source)).size
        return LoadedImage(digest, len(data), self._sizes[digest], path)
