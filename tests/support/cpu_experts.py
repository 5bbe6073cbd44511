"""Imported into vLLM's CPU workers, which lack two collectives that experts across ranks need."""

import torch
import torch.distributed as dist
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class Collectives:
    """`--worker-extension-cls` names this class, only to have the module imported."""


def _all_gatherv(self, input_, dim=0, sizes=None):
    if not isinstance(input_, torch.Tensor):
        return [_all_gatherv(self, each, dim) for each in input_]
    parts = [None] * self.world_size
    dist.all_gather_object(parts, input_.clone(), group=self.cpu_group)
    return torch.cat(parts, dim)


def _reduce_scatterv(self, input_, dim=-1, sizes=None):
    dist.all_reduce(total := input_.clone(), group=self.cpu_group)
    return total.split(sizes or total.shape[dim] // self.world_size, dim)[self.rank_in_group]


CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = _all_gatherv, _reduce_scatterv
