"""Captures layers under pipeline parallelism, and relays them to the last stage, which writes.

Each stage keeps the layers that its own blocks produce, and adds them to the tensors that vLLM
sends to the next stage. Each layer also gets a witness: the first columns of what the block of
that number really received. The proof of the layer compares the two.

What runs inside the decoder is traced by torch.compile, and is not run at all when a CUDA graph is
replayed. So it only appends tensors to lists, which it finds through its own module. The hooks on
the whole model then return those tensors, since only a model's outputs are filled again.
"""

import inspect
import types
from dataclasses import dataclass, field
from typing import Any

import torch

from hsdump_vllm import families
from hsdump_vllm.families import CapturedModel
from hsdump_vllm.support import UnsupportedError

WITNESS_COLUMNS = 64
RELAY_KEY = "hsdump_layers"  # among the tensors that vLLM sends to the next stage
_RECEIVED = "intermediate_tensors"  # the model's argument
_NO_PIPELINE = "use --tensor-parallel-size in its place, also across nodes"


@dataclass(frozen=True)
class _Part:
    """A layer or its witness: some columns of the tensor that the stages relay."""

    layer: int
    is_witness: bool
    block: int  # at which it is taken
    width: int


@dataclass
class _BlockTap:
    """Keeps the residual stream, or its first `columns`, on one side of a block."""

    columns: int | None
    is_partial: bool  # the block's hidden states are one rank's share of a sum
    kept: list[torch.Tensor] = field(default_factory=list)

    def keep(self, hidden: torch.Tensor, residual: torch.Tensor | None) -> None:
        hidden = hidden[..., : self.columns].clone()  # later blocks work in place
        if residual is not None:
            hidden = families.sum_over_ranks(hidden) if self.is_partial else hidden
            hidden = hidden + residual[..., : self.columns]
        self.kept.append(hidden)


@dataclass
class _BlockTaps:
    parameters: tuple[str, ...]  # of the block's `forward`
    inputs: list[_BlockTap] = field(default_factory=list)
    outputs: list[_BlockTap] = field(default_factory=list)


@dataclass
class _ReportedLayers:
    """What a decoder reports through `_maybe_add_hidden_state` in one step."""

    first_block: int
    kept: dict[int, list[torch.Tensor]]  # by layer
    numbers: list[int] = field(default_factory=list)  # as the decoder gave them


class PipelineStage:
    """This worker's stage of a model. Making one sets the model up, or raises UnsupportedError."""

    def __init__(self, model: Any, layers: tuple[int, ...], depth: int, width: int) -> None:
        families.require_layers_exposed(model)
        self._name = type(model).__name__
        self._decoder, self._blocks = _find_blocks(model, depth)
        own = [number for number, block in enumerate(self._blocks) if not _is_missing(block)]
        self._first, self._end, self._is_last = own[0], own[-1] + 1, own[-1] + 1 == depth
        self._reported = self._reported_layers(model)

        columns = min(WITNESS_COLUMNS, width)
        # A layer comes from the block before it, and its witness from the block after it.
        parts = [_Part(layer, False, max(layer - 1, 0), width) for layer in layers]
        parts += [_Part(layer, True, min(layer, depth - 1), columns) for layer in layers]
        self._parts = [part for part in parts if part.block < self._end]
        self._earlier = [part for part in self._parts if part.block < self._first]
        self._kept = {part: self._keep(part) for part in self._parts if part.block >= self._first}
        self._received: dict[_Part, torch.Tensor] = {}
        self.captured = CapturedModel(self._decoder, num_witnesses=len(layers))
        model.register_forward_pre_hook(self._before_step, with_kwargs=True)
        model.register_forward_hook(self._after_step)

    @property
    def received_width(self) -> int:
        """The columns of the tensor that comes from the stage before, or 0 if none comes."""
        return sum(part.width for part in self._earlier)

    def _reported_layers(self, model: Any) -> _ReportedLayers | None:
        """Take over the decoder's own reports. Return None if its blocks' outputs are used."""
        decoder = self._decoder
        if "hidden_states" not in _parameters(self._blocks[self._first]):
            raise _unsupported(self._name)
        if families.has_plain_blocks(model, decoder):
            return None
        names = inspect.unwrap(type(decoder).forward).__code__.co_names
        # A decoder that also looks at the layers' numbers computes them in a way of its own.
        if "_maybe_add_hidden_state" not in names or "aux_hidden_state_layers" in names:
            raise _unsupported(self._name)
        decoder.hsdump_layers = _ReportedLayers(self._first, {})
        decoder._maybe_add_hidden_state = types.MethodType(_keep_reported, decoder)
        return decoder.hsdump_layers

    def _keep(self, part: _Part) -> list[torch.Tensor]:
        """Return the list to which each step appends this part."""
        if part.is_witness or not self._reported:
            columns = part.width if part.is_witness else None
            return self._tap(part.block, part.block == part.layer, columns)
        self._reported.kept[part.layer] = []
        self._decoder.aux_hidden_state_layers = tuple(self._reported.kept)
        return self._reported.kept[part.layer]

    def _tap(self, number: int, is_input: bool, columns: int | None) -> list[torch.Tensor]:
        block = self._blocks[number]
        if not hasattr(block, "hsdump_taps"):
            block.hsdump_taps = _BlockTaps(_parameters(block))
            block.register_forward_pre_hook(_keep_inputs, with_kwargs=True)
            block.register_forward_hook(_keep_outputs)
        tap = _BlockTap(columns, families.has_partial_blocks(self._decoder))
        (block.hsdump_taps.inputs if is_input else block.hsdump_taps.outputs).append(tap)
        return tap.kept

    def _before_step(self, _: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Take the earlier stages' layers out of what the model receives."""
        if self._reported:
            self._reported.numbers.clear()
        if not self._earlier:
            return None
        received = kwargs[_RECEIVED]
        others = dict(received.tensors)
        states = others.pop(RELAY_KEY).split([part.width for part in self._earlier], dim=1)
        self._received = dict(zip(self._earlier, states, strict=True))
        return args, kwargs | {_RECEIVED: type(received)(others)}

    def _after_step(self, _: Any, args: Any, output: Any) -> Any:
        """Add the layers and witnesses so far to the model's output."""
        found, self._received = self._received, {}
        for part, kept in self._kept.items():
            if len(kept) != 1:
                raise UnsupportedError(
                    f"vLLM's {self._name} gives layer {part.layer} {len(kept)} times in a step: "
                    + _NO_PIPELINE
                )
            found[part] = kept.pop().flatten(end_dim=-2)  # Transformers adds a batch dimension
        states = [found[part] for part in self._parts]
        if self._is_last:
            return output, [state.contiguous() for state in states]
        # As one tensor, which is one message. On the CPU, vLLM sends at most eight.
        relayed = {RELAY_KEY: torch.cat(states, dim=1)} if states else {}
        return type(output)(output.tensors | relayed)


def _unsupported(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"hsdump cannot capture vLLM's {name} with pipeline parallelism: {_NO_PIPELINE}"
    )


def _is_missing(block: torch.nn.Module) -> bool:
    """Whether this is a placeholder for another stage's block, which keeps the numbers global."""
    return type(block).__name__ == "PPMissingLayer"


def _find_blocks(model: Any, depth: int) -> tuple[Any, Any]:
    """Return the decoder, and its list of blocks."""
    for owner in model.modules():
        for blocks in owner.children():
            is_whole = isinstance(blocks, torch.nn.ModuleList) and len(blocks) == depth
            if is_whole and 0 < sum(map(_is_missing, blocks)) < depth:
                return owner, blocks
    raise _unsupported(type(model).__name__)


def _parameters(block: torch.nn.Module) -> tuple[str, ...]:
    return tuple(inspect.signature(block.forward).parameters)


def _keep_inputs(block: Any, args: Any, kwargs: dict[str, Any]) -> None:
    given = {**dict(zip(block.hsdump_taps.parameters, args, strict=False)), **kwargs}
    for tap in block.hsdump_taps.inputs:
        tap.keep(given["hidden_states"], given.get("residual"))


def _keep_outputs(block: Any, args: Any, output: Any) -> None:
    outputs = output if isinstance(output, tuple) else (output,)
    residual = outputs[1] if "residual" in block.hsdump_taps.parameters else None
    for tap in block.hsdump_taps.outputs:
        tap.keep(outputs[0], residual)


def _keep_reported(decoder: Any, found: Any, number: int, hidden: Any, residual: Any) -> Any:
    """Stands in for `_maybe_add_hidden_state`. The decoder's own list, `found`, stays empty."""
    reported = decoder.hsdump_layers
    reported.numbers.append(number)
    if reported.numbers[:2] == [0, 1]:  # MiniMax-M2, Granite and others count from 0 on each stage
        number += reported.first_block
    if number in reported.kept:
        families.add_copy(decoder, reported.kept[number], number, hidden, residual)
    return found
