import pytest

from support.data import random_tokens, token_rows
from support.trainer_dumps import dump_rows
from support.training import trainer_runner


@pytest.fixture(scope="session")
def rows():
    """Half of them share a prefix, which shards store once."""
    return token_rows(6) + token_rows(6, seed=1, prefix=random_tokens(40, seed=9))


@pytest.fixture(scope="session")
def shards(rows, tmp_path_factory):
    """Layers 2 to 6 and the final state, in float32. Tests must not change it."""
    return dump_rows(tmp_path_factory.mktemp("trainers") / "shards", rows, "--layers", "dflash")


@pytest.fixture(scope="session")
def run():
    with trainer_runner() as run:
        yield run
