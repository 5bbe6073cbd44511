import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from hsdump.errors import DamagedError
from hsdump.reading.tensor_file import TensorFile

STATES = torch.arange(40 * 5000, dtype=torch.float32).view(40, 2, 2500)  # 7 rows get mapped
SPANS = st.integers(0, 39).flatmap(lambda row: st.tuples(st.just(row), st.integers(1, 40 - row)))


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("tensors") / "states.safetensors"
    save_file({"states": STATES}, path)
    return TensorFile(path)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(SPANS, min_size=1, max_size=4))
def test_any_ranges_are_joined_in_order(file, ranges):
    wanted = torch.cat([STATES[row : row + count] for row, count in ranges])
    assert torch.equal(file.rows("states", ranges), wanted)


@pytest.mark.parametrize("ranges", [[], [(39, 2)], [(-1, 2)], [(0, 0)], [(0, 2**62)]])
def test_rows_outside_the_tensor_are_refused(file, ranges):
    with pytest.raises(DamagedError, match="points at rows"):
        file.rows("states", ranges)
