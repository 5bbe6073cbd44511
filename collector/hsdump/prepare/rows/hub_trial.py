"""Downloading only the start of a remote dataset's files, for a trial with --limit."""

import contextlib
import itertools
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import BinaryIO

import pyarrow.parquet as pq
import xxhash

from hsdump.common.commit import link
from hsdump.common.errors import UsageError
from hsdump.prepare.rows.files import file_rows

_BLOCK_BYTES = 1 << 20
_BATCH_ROWS = 64


def download_starts(urls: Sequence[str], num_rows: int, columns: Collection[str]) -> list[Path]:
    """Return local files that begin with the first `num_rows` rows. The last may be cut after them.

    The files lie in the cache of `datasets`, so that a rerun finds them unchanged.
    """
    import datasets
    from datasets.utils.file_utils import xopen

    cache, paths = Path(datasets.config.HF_DATASETS_CACHE, "hsdump-trials"), []
    cache.mkdir(parents=True, exist_ok=True)
    for url in urls:  # the Hub's have the commit in them
        name = url.rpartition("/")[2]
        path = cache / xxhash.xxh3_128_hexdigest(f"{num_rows} {url}".encode()) / name
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=cache) as folder, xopen(url, "rb") as remote:
                _copy_start(remote, Path(folder, name), num_rows, columns)
                link(Path(folder, name), path)
        paths.append(path)
        num_rows -= _count_rows(path, num_rows, columns)
        if not num_rows:
            break
    return paths


def _copy_start(remote: BinaryIO, path: Path, num_rows: int, columns: Collection[str]) -> None:
    if path.suffix.lower() in (".parquet", ".pq"):  # its index is at its end
        file = pq.ParquetFile(remote, buffer_size=_BLOCK_BYTES, pre_buffer=False)
        batches = file.iter_batches(_BATCH_ROWS, use_threads=False)
        with pq.ParquetWriter(path, file.schema_arrow) as writer:
            while num_rows > 0 and (batch := next(batches, None)) is not None:
                writer.write_batch(batch)
                num_rows -= len(batch)
        return
    with path.open("wb") as local:
        next_count = 0  # the size at which the rows are counted again
        while block := remote.read(_BLOCK_BYTES):
            local.write(block)
            if local.tell() >= next_count:
                local.flush()
                if _count_rows(path, num_rows + 1, columns) > num_rows:  # the last may be cut
                    return
                next_count = 2 * local.tell()


def _count_rows(path: Path, most: int, columns: Collection[str]) -> int:
    count = 0
    with contextlib.suppress(UsageError):  # as where the file is cut
        for _ in itertools.islice(file_rows(path, columns), most):
            count += 1
    return count
