"""How one vLLM engine lies on GPUs and nodes, and which of its workers write states."""

from collections.abc import Sequence
from typing import Self

from pydantic import BaseModel, ConfigDict

from hsdump.common.errors import UsageError
from hsdump.engines.vllm.flags import flag_count, flag_value


class Topology(BaseModel):
    """An engine has `data` ranks. Each is a pipeline of `stages`, with `tensor` GPUs a stage."""

    model_config = ConfigDict(frozen=True)

    tensor: int = 1
    stages: int = 1
    data: int = 1  # which vLLM hides from a dense model's workers
    context: int = 1  # prefill context parallelism, which only generating can use
    nodes: int = 1
    local_data: int | None = None  # the data-parallel ranks on this node, if a flag names them

    @classmethod
    def of(cls, flags: Sequence[str]) -> Self:
        """Read vLLM's normalised flags. Raises UsageError for GPUs that do not fit the nodes."""
        local = flag_value(flags, "--data-parallel-size-local") or ""
        topology = cls(
            tensor=flag_count(flags, "--tensor-parallel-size"),
            stages=flag_count(flags, "--pipeline-parallel-size"),
            data=flag_count(flags, "--data-parallel-size"),
            context=flag_count(flags, "--prefill-context-parallel-size"),
            nodes=flag_count(flags, "--nnodes"),
            local_data=int(local) if local.isdecimal() else None,
        )
        if topology.gpus % topology.nodes:
            raise UsageError(
                f"an engine of {topology.gpus} GPUs does not divide among {topology.nodes} nodes: "
                "set --tensor-parallel-size, --pipeline-parallel-size or --data-parallel-size "
                "after --"
            )
        return topology

    @property
    def gpus_per_rank(self) -> int:
        return self.tensor * self.context * self.stages

    @property
    def gpus(self) -> int:
        return self.gpus_per_rank * self.data

    @property
    def gpus_per_node(self) -> int:
        share = self.gpus // self.nodes
        if self.local_data is None:
            return share
        return max(min(self.gpus_per_rank * self.local_data, share), 1)

    @property
    def writer(self) -> int:
        """The worker that writes a data-parallel rank's states: the first of its last stage."""
        return (self.stages - 1) * self.tensor

    @property
    def needs_shared_channel(self) -> bool:
        """Whether a writer runs on another node than the first, where the client is."""
        return self.nodes > 1 and (self.data > 1 or self.writer >= self.gpus_per_node)
