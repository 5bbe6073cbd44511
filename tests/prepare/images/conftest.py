import pytest

from support.data import dump_rows
from support.images import image_model, image_rows


@pytest.fixture(scope="session")
def image_dump(tmp_path_factory):
    """Of `image_rows`, by Transformers. Its input lies beside it."""
    folder = tmp_path_factory.mktemp("images")
    options = {"model": image_model("qwen3_vl"), "engine": "transformers", "max_seq_len": 256}
    assert dump_rows(folder, image_rows(folder), **options).complete
    return folder / "dump"
