"""An engine may continue a dump only if it agrees with every engine before it."""

import numpy as np
import pytest
import torch

import hsdump
from hsdump.common.errors import DamagedError, UsageError
from hsdump.store.dump.engine_record import EngineRecord, admit_engine, logged_engines
from hsdump.store.states.norm import FinalNorm, fit_norm
from support.dumps import copy_dump, cut, dump_rows

WIDTH = 64
WEIGHT = np.linspace(0.5, 3, WIDTH, dtype=np.float32)


def engine(**changes):
    norm = FinalNorm(**{"kind": "rms", "eps": 1e-6, "weight": WEIGHT} | changes)
    return EngineRecord(engine="any", norm=norm)


@pytest.mark.parametrize(
    ("field", "value"), [("kind", "layer"), ("eps", 1e-5), ("weight", WEIGHT + 1), ("bias", WEIGHT)]
)
def test_another_final_norm_is_refused(tmp_path, field, value):
    admit_engine(tmp_path, engine())
    with pytest.raises(UsageError, match=f"final norm differs in its {field}$"):
        admit_engine(tmp_path, engine(**{field: value}))


def test_a_norm_that_differs_only_by_rounding_or_a_bias_of_zeros_is_admitted(tmp_path):
    first = admit_engine(tmp_path, engine())
    rounded = torch.from_numpy(WEIGHT).bfloat16().float().numpy()
    other = engine(weight=rounded, eps=float(np.float32(1e-6)), bias=np.zeros(WIDTH, np.float32))
    assert admit_engine(tmp_path, other).model_dump() == first.model_dump()


@pytest.mark.parametrize(("module", "kind"), [("RMSNorm", "rms"), ("LayerNorm", "layer")])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_rounding_does_not_choose_the_kind_where_both_fit(module, kind, dtype):
    norm = getattr(torch.nn, module)(WIDTH, eps=1e-6)
    for seed in range(10):
        pre = torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(seed))
        pre = (pre - pre.mean(-1, keepdim=True)).to(dtype)
        post = norm(pre.float()).detach().to(dtype)
        assert fit_norm(torch.nn.Sequential(norm), pre, post).kind == kind


def test_a_damaged_record_cannot_hide_a_conflict(tmp_path):
    admit_engine(tmp_path, EngineRecord(engine="Transformers"))
    admit_engine(tmp_path, EngineRecord(engine="vLLM", conditions={"dtype": "bf16"}))
    (path,) = (path for path, each in logged_engines(tmp_path).items() if each.conditions)
    cut(path, 20)
    with pytest.raises(DamagedError, match=f"{path.name} is damaged"):
        admit_engine(tmp_path, EngineRecord(engine="vLLM", conditions={"dtype": "fp16"}))


def test_run_and_verify_report_a_damaged_record_with_a_remedy_that_works(tmp_path):
    root = copy_dump(tmp_path)
    (path,) = logged_engines(root)
    cut(path, 20)
    result = hsdump.verify(root)
    assert result.num_conversations and [str(path) in fault for fault in result.faults] == [True]
    with pytest.raises(DamagedError, match="move it away"):
        dump_rows(root)
    path.unlink()
    assert dump_rows(root).complete and hsdump.verify(root).ok
