"""States of a real model's size read back the same with Numba and without."""

import sys
from pathlib import Path

import pytest
import torch

from hsdump.store.codecs import CODECS, kernels
from hsdump.store.codecs.kernels import COMPILED_VALUES
from hsdump.store.states.norm import FinalNorm
from hsdump.store.states.stored import Stored

WIDTH = 1001  # no multiple of a vector's length
COUNT = COMPILED_VALUES // WIDTH + 1


def forget_kernels(monkeypatch):
    for name in ("cpu_kernels", "int4_kernel"):
        monkeypatch.delitem(sys.modules, f"hsdump.store.codecs.{name}", raising=False)
    kernels._load.cache_clear()


@pytest.fixture(autouse=True, params=["with Numba", "without"])
def numba(request, monkeypatch, capsys):
    if request.param == "without":
        forget_kernels(monkeypatch)
        monkeypatch.setitem(sys.modules, "numba", None)  # importing it then fails
    found = kernels.compiled_kernels(torch.empty(COMPILED_VALUES))
    assert (found is None) == (request.param == "without") and not capsys.readouterr().err
    yield
    kernels._load.cache_clear()


def test_a_broken_numba_is_reported_once(tmp_path, monkeypatch, capsys):
    (tmp_path / "numba.py").write_text("raise ImportError('Numba needs another NumPy')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "numba")
    forget_kernels(monkeypatch)
    assert [kernels.compiled_kernels(torch.empty(COMPILED_VALUES)) for _ in "12"] == [None, None]
    assert capsys.readouterr().err.count("Numba needs another NumPy") == 1


def random_values(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("kind", "biased"), [("rms", False), ("rms", True), ("layer", False)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_norm_is_right_to_the_last_place(kind, biased, dtype):
    states = (random_values(COUNT, 3, WIDTH) + 0.5).to(dtype)
    pre, weight = states[:, 2], random_values(WIDTH)
    pre[0, 7], pre[1], pre[2, 5] = 25_000, 0, torch.nan
    bias = weight.flip(0).numpy() if biased else None
    norm = FinalNorm(kind=kind, eps=1e-2, weight=weight.numpy(), bias=bias)
    ids = torch.arange(COUNT)
    post = Stored(Path(), None, ids, None, dtype, states[:, :2], pre, None, norm).after_norm()
    x = pre.double() - (pre.double().mean(-1, keepdim=True) if kind == "layer" else 0)
    exact = x * (x.square().mean(-1, keepdim=True) + 1e-2).rsqrt() * weight
    exact = (exact + torch.from_numpy(bias) if biased else exact).to(dtype)
    torch.testing.assert_close(post, exact, rtol=torch.finfo(dtype).eps, atol=1e-5, equal_nan=True)
    assert (post[3:] == exact[3:]).double().mean() > 0.99


@pytest.mark.parametrize("count", [1, COUNT])
@pytest.mark.parametrize("scales_per_token", [1, 2])
def test_every_fp8_code_reads_as_torch_has_it(count, scales_per_token):
    codes = torch.arange(count * 2 * WIDTH).to(torch.uint8).view(count, 2, WIDTH)
    states = codes.view(torch.float8_e4m3fn)
    scales = random_values(count, scales_per_token, 1).mul(10).exp()
    expected = (states.float() * scales).bfloat16()
    found = CODECS["fp8"].decode([states, scales], WIDTH)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("width", [576, 2879, 4096])  # under a vector of groups, over one, and two
@pytest.mark.parametrize(("num_slots", "num_last"), [(1, 0), (2, 1), (3, 2)])
def test_any_int4_bytes_read_the_same_in_bulk_as_in_small_pieces(num_slots, num_last, width):
    codec, generator = CODECS["int4"], torch.Generator().manual_seed(0)
    count = COMPILED_VALUES // width + 1
    codes, scales = ((count, *part.row_shape) for part in codec.parts(num_slots, width, num_last))
    parts = [
        torch.randint(256, codes, generator=generator).to(torch.uint8),
        random_values(*scales).mul(5).exp().bfloat16(),
    ]
    parts[0][0], parts[0][1] = 0, 255  # the largest sums
    parts[1][2:7] = torch.tensor([0, 1e-40, 3e38, torch.inf, torch.nan]).view(-1, 1, 1)
    pieces = zip(*(part.split(count // 4) for part in parts), strict=True)
    expected = torch.cat([codec.decode(piece, width) for piece in pieces])
    torch.testing.assert_close(codec.decode(parts, width), expected, rtol=0, atol=0, equal_nan=True)
