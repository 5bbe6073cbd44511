"""Every codec gives back what it was given, within the loss that it states."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings

from hsdump.store.codecs import CODECS
from hsdump.store.codecs.kernels import gpu_kernels
from hsdump.store.states.layout import StateSpec
from support.codecs import any_states, assert_within_loss, hard_states, round_trip


@pytest.mark.parametrize("name", CODECS)
@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(drawn=any_states())
def test_any_states_come_back(name, drawn):
    states, final = drawn
    assert_within_loss(round_trip(name, states, final), states, name)


@pytest.mark.parametrize("name", CODECS)
def test_a_row_does_not_depend_on_its_neighbours(name):
    states = hard_states(5000, 2, 70, seed=0)  # more than one block
    assert torch.equal(round_trip(name, states)[4321:4323], round_trip(name, states[4321:4323]))


@pytest.mark.parametrize("width", [576, 2048, 2880, 4096, 7168])
def test_int4_takes_three_tenths_of_the_bytes(width):
    small, full = (StateSpec((1, 2, 3), True, name, width).row_bytes for name in ("int4", "bf16"))
    assert small / full == 19 / 64


INTERPRETED = """
from hsdump.store.codecs import int4
from hsdump.store.codecs import gpu_kernels
from support.codecs import assert_within_loss, hard_states, round_trip

int4.gpu_kernels, int4._encode = lambda _: gpu_kernels, None
for width in 1, 100, 4096, 7168:
    states = hard_states(4, 3, width, seed=0).float()  # the interpreter cannot multiply bf16
    assert_within_loss(round_trip("int4", states), states, "int4")
"""


def test_int4s_gpu_kernel_in_tritons_interpreter():
    """In a process of its own, since Triton reads that switch on import."""
    env, tests = os.environ | {"TRITON_INTERPRET": "1"}, Path(__file__).parents[1]
    subprocess.run([sys.executable, "-c", INTERPRETED], env=env, cwd=tests, check=True)


@pytest.mark.parametrize(("capability", "is_used"), [((7, 5), False), ((8, 0), True)])
def test_the_gpu_kernel_needs_a_gpu_with_bf16(monkeypatch, capability, is_used):
    """Triton 3.2 cannot compile its scales for an older one."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert bool(gpu_kernels(SimpleNamespace(is_cuda=True, device="cuda"))) == is_used


def test_int4_keeps_the_last_state_better_than_a_layer():
    states = torch.randn(50, 1, 256, generator=torch.Generator().manual_seed(0)).expand(-1, 2, -1)
    layer, last = (round_trip("int4", states) - states).norm(dim=(0, 2))
    assert 3.5 < layer / last < 4.5


def test_a_huge_channel_costs_int4_only_its_own_group():
    states = torch.randn(50, 1, 576, generator=torch.Generator().manual_seed(0))
    loud = states.clone()
    loud[..., 100] = 25_000
    changed = (round_trip("int4", loud) != round_trip("int4", states)).any(0)[0]
    assert changed.nonzero().flatten().tolist() == list(range(100 % 9, 576, 9))
