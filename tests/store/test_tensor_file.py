import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hsdump.common.errors import DamagedError
from hsdump.store.containers.container import TensorSpec
from hsdump.store.containers.mapping import private_bytes
from hsdump.store.containers.safetensors import SafetensorsFile, TensorFile

SPANS = st.integers(0, 39).flatmap(lambda row: st.tuples(st.just(row), st.integers(1, 40 - row)))


def states(width):
    return torch.arange(40 * width, dtype=torch.float32).view(40, width)  # 7 rows get mapped


@pytest.fixture(scope="module", params=[5000, 5120], ids=["odd rows", "rows of whole pages"])
def file(tmp_path_factory, request):
    path = tmp_path_factory.mktemp("tensors") / "states.safetensors"
    container = SafetensorsFile({"states": TensorSpec("fp32", (40, request.param))}, {})
    ((_, header),) = container.framing({})
    path.write_bytes(header + states(request.param).numpy().tobytes())
    return TensorFile(path)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(SPANS, min_size=1, max_size=4))
def test_any_ranges_are_joined_in_order(file, ranges):
    whole = states(file.entry("states").shape[1])
    joined = file.rows("states", ranges)
    joined += 1  # must reach neither the file nor a second copy of the same row
    assert torch.equal(joined - 1, torch.cat([whole[row : row + count] for row, count in ranges]))


@pytest.mark.parametrize("ranges", [[], [(39, 2)], [(-1, 2)], [(0, 0)], [(0, 2**62)]])
def test_rows_outside_the_tensor_are_refused(file, ranges):
    with pytest.raises(DamagedError, match="points at rows"):
        file.rows("states", ranges)


def test_pages_that_cannot_be_read_raise_an_error_and_not_a_signal(file):
    size = file.path.stat().st_size  # a page past the end fails as one on a dead mount does
    with file.path.open("rb") as stream, pytest.raises(EOFError):
        private_bytes(stream.fileno(), [(0, 2 * size)])
