"""Relaying layers through pipeline stages. Small stand-ins have the structure of vLLM's models."""

from itertools import pairwise

import pytest
import torch
from torch import nn

from hsdump_vllm import families
from hsdump_vllm.pipeline import WITNESS_COLUMNS, PipelineStage
from hsdump_vllm.runners import Step
from hsdump_vllm.support import UnsupportedError

DEPTH, WIDTH, RANKS = 5, WITNESS_COLUMNS + 8, 2
ROWS = torch.linspace(1, 2, 6 * WIDTH).view(6, WIDTH)


class IntermediateTensors:
    def __init__(self, tensors):
        self.tensors = tensors


class PPMissingLayer(nn.Identity):
    pass


class Block(nn.Module):
    """Adds 1 to the stream, in place. With several ranks it returns only its own rank's share."""

    def __init__(self, ranks):
        super().__init__()
        self.ranks = ranks

    def forward(self, positions, hidden_states, residual):
        residual = hidden_states if residual is None else residual.add_(hidden_states * self.ranks)
        return torch.full_like(hidden_states, 1 / self.ranks), residual


class Decoder(nn.Module):
    """Reports its layers by their global numbers, and drops them unless it is the last stage."""

    aux_hidden_state_layers, ranks = (), 1

    def __init__(self, first, end):
        super().__init__()
        self.first, self.end = first, end
        blocks = (Block(self.ranks) if first <= n < end else PPMissingLayer() for n in range(DEPTH))
        self.layers = nn.ModuleList(blocks)

    def _maybe_add_hidden_state(self, found, number, hidden, residual):
        if number in self.aux_hidden_state_layers:
            found.append(hidden if residual is None else hidden + residual)
        return found

    def reported(self, number):
        return number

    def forward(self, hidden, residual):
        found = self._maybe_add_hidden_state([], self.reported(self.first), hidden, residual)
        for number in range(self.first, self.end):
            hidden, residual = self.layers[number](None, hidden, residual=residual)
            self._maybe_add_hidden_state(found, self.reported(number + 1), hidden, residual)
        return hidden, residual


class FromZero(Decoder):
    def reported(self, number):
        return number - self.first


class EntryIsZero(Decoder):
    def reported(self, number):
        return 0 if number == self.first else number


class OffByOne(Decoder):
    def reported(self, number):
        return number - 1


class OwnWay(Decoder):
    def forward(self, hidden, residual):
        return hidden, self.aux_hidden_state_layers


class Unreduced(Decoder):
    """As GLM-5: it reports nothing, and passes the summed stream to the next stage."""

    __module__, ranks = "vllm.models.deepseek_v32.nvidia.model", RANKS

    def forward(self, hidden, residual):
        for number in range(self.first, self.end):
            hidden, residual = self.layers[number](None, hidden, residual)
        return residual + hidden * RANKS, None

    forward.__module__ = __module__


class Model(nn.Module):
    def __init__(self, decoder):
        super().__init__()
        self.model = decoder

    def set_aux_hidden_state_layers(self, layers):
        raise AssertionError("this would turn vLLM's own relay on")

    def forward(self, intermediate_tensors):
        given = intermediate_tensors.tensors if intermediate_tensors else {"hidden": ROWS.clone()}
        assert given.keys() <= {"hidden", "residual"}
        hidden, residual = self.model(given["hidden"], given.get("residual"))
        if self.model.end == DEPTH:
            return hidden
        return IntermediateTensors({"hidden": hidden, "residual": residual})


def last_step(kind, boundaries, layers, compiles=False):
    models = [Model(kind(first, end)) for first, end in pairwise([0, *boundaries, DEPTH])]
    stages = [PipelineStage(model, layers, DEPTH, WIDTH) for model in models]
    for model in models * compiles:
        model.model.compile(fullgraph=True, backend="aot_eager")
    for _ in range(2):  # nothing of one step is left for the next
        output = None
        for model, stage in zip(models, stages, strict=True):
            sent = output.tensors if output else {}
            widths = [sent[key].shape[1] for key in sent.keys() - {"hidden", "residual"}]
            # vLLM's transport insists on the very tensors for which the stage has buffers.
            assert widths == ([stage.received_width] if stage.received_width else [])
            output = model(intermediate_tensors=output)
    post, aux = output
    return stages[-1].captured.mend(Step(set(), [], [], aux, post))


def assert_holds(step, layers):
    wanted = [ROWS + layer for layer in layers]
    torch.testing.assert_close(step.aux, wanted)
    torch.testing.assert_close(step.witnesses, [rows[:, :WITNESS_COLUMNS] for rows in wanted])


@pytest.fixture(autouse=True)
def two_ranks(monkeypatch):
    monkeypatch.setattr(families, "sum_over_ranks", lambda states: states.mul_(RANKS))


@pytest.mark.parametrize("layers", [(0, 1, 2, 3, 4, 5), (1,), (2, 3), (5,)], ids=str)
@pytest.mark.parametrize("boundaries", [[1], [2], [4], [2, 3], [1, 2, 3, 4]], ids=str)
@pytest.mark.parametrize("kind", [Decoder, FromZero, EntryIsZero, Unreduced])
def test_each_slot_holds_its_layer_however_the_model_counts_and_is_cut(kind, boundaries, layers):
    assert_holds(last_step(kind, boundaries, layers), layers)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [FromZero, Unreduced])
def test_the_layers_leave_a_compiled_decoder(kind):
    assert_holds(last_step(kind, [2], (0, 2, 3, 5), compiles=True), (0, 2, 3, 5))


def test_other_numbers_show_against_the_witnesses_or_stop_the_step():
    step = last_step(OffByOne, [2], (3,))
    assert not torch.allclose(step.aux[0][:, :WITNESS_COLUMNS], step.witnesses[0])
    with pytest.raises(UnsupportedError, match="gives layer 5 0 times"):
        last_step(OffByOne, [2], (5,))


def test_a_model_with_a_way_of_its_own_is_refused_as_soon_as_it_is_built():
    with pytest.raises(UnsupportedError, match="use --tensor-parallel-size"):
        PipelineStage(Model(OwnWay(0, 2)), (2,), DEPTH, WIDTH)
