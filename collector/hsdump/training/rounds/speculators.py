"""Rounds as speculators' models predict them. Importing this imports speculators."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from speculators import SpeculatorModel, SpeculatorModelConfig

from hsdump.training.rounds import base
from hsdump.training.rounds.base import Predictor, Variant
from hsdump.training.rounds.checkpoint import Checkpoint
from hsdump.training.trainers.hooks import replaced


def load_predictor(checkpoint: Checkpoint) -> Predictor:
    config = SpeculatorModelConfig.from_pretrained(checkpoint.path)
    config.transformer_layer_config._attn_implementation = "sdpa"
    config.speculators_config.verifier.name_or_path = checkpoint.teacher
    model = SpeculatorModel.from_pretrained(checkpoint.path, config=config, dtype=torch.float32)
    kind = (
        _SpeculatorsEaglePredictor
        if checkpoint.algorithm == "eagle3"
        else _SpeculatorsDflashPredictor
    )
    return kind(model, checkpoint)


class _SpeculatorsPredictor(Predictor):
    model: Any

    def __init__(self, model: Any, checkpoint: Checkpoint) -> None:
        window = model.sliding_window if model.uses_sliding_window_attn else None
        is_eagle = checkpoint.algorithm == "eagle3"
        self.model = model
        self.trained = Variant(
            checkpoint.layers,
            dict(model.rotary_emb.config.rope_parameters),
            base.vocabulary_of(model.d2t, model.draft_vocab_size),
            frozenset(n for n in base.NORMS if getattr(model.config, n)) if is_eagle else None,
            window,
        )
        if window and not model.uses_full_attn:  # each EAGLE layer looks back from the one below
            self.reach = window * (len(model.layers) if is_eagle else 1)

    @contextlib.contextmanager
    def _window(self, size: int | None, positions: Callable[[], torch.Tensor]) -> Iterator[None]:
        """Let the window slide with each draft, as in vLLM. speculators holds it at the anchor.

        The two differ by a few of the oldest tokens, which no setting can mend. `positions` gives
        those of the queries in the present step.
        """

        def slide(_: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            mask = kwargs["attention_mask"]
            keys = torch.arange(mask.shape[-1], device=mask.device)  # those of drafts come last
            is_near = keys > positions()[:, None] - self.model.sliding_window
            return args, kwargs | {"attention_mask": mask & is_near}

        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced(self.model, sliding_window=size))
            for number in self.model.sliding_window_indices if size else ():
                layer = self.model.layers[number]
                stack.enter_context(layer.register_forward_pre_hook(slide, with_kwargs=True))
            yield


class _SpeculatorsEaglePredictor(_SpeculatorsPredictor):
    def logits(
        self,
        ids: torch.Tensor,
        states: torch.Tensor,
        anchors: torch.Tensor,
        num_drafts: int,
        variant: Variant,
    ) -> torch.Tensor:
        model, norms, steps = self.model, variant.norms or (), list[torch.Tensor]()
        rows = anchors - 1  # row t has the states of token t and the embedding of token t + 1
        positions = torch.arange(len(ids) - 1, device=ids.device)
        with (
            base.with_rope(model, variant.rope),
            self._window(variant.window, lambda: positions + len(steps)),
            replaced(
                model,
                input_norm=model.input_norm if base.INPUT_NORM in norms else None,
                fc_norm=model.fc_norm if base.LAYER_NORMS in norms else None,
            ),
            replaced(model.config, norm_output=base.OUTPUT_NORM in norms),
            replaced(model.layers[0], norm_before_residual=base.RESIDUAL_NORM in norms),
            model.lm_head.register_forward_pre_hook(lambda _, inputs: inputs[0][:, rows]),
            model.lm_head.register_forward_hook(lambda _, __, logits: steps.append(logits[0])),
        ):
            model(
                hidden_states=states[None, :-1],
                input_ids=ids[None, 1:],
                document_ids=torch.zeros_like(ids[None, 1:]),
                ttt_steps=num_drafts,
            )
        return torch.stack(steps, 1)


class _SpeculatorsDflashPredictor(_SpeculatorsPredictor):
    def logits(
        self,
        ids: torch.Tensor,
        states: torch.Tensor,
        anchors: torch.Tensor,
        num_drafts: int,
        variant: Variant,
    ) -> torch.Tensor:
        # speculators takes no anchor in the last block, so one token is added.
        model, ids = self.model, torch.cat([ids, ids[-1:]])[None]
        positions = anchors[:, None] + torch.arange(num_drafts + 1, device=ids.device)
        with (
            base.with_rope(model, variant.rope),
            self._window(variant.window, positions.flatten),
            replaced(model, block_size=num_drafts + 1),
        ):
            _, logits, *_ = model._backbone_forward(
                hidden_states=torch.cat([states, states[-1:]])[None],
                input_ids=ids,
                loss_mask=torch.zeros_like(ids).index_fill(1, anchors, 1),
                verifier_last_hidden_states=states.new_zeros(*ids.shape, model.hidden_size),
                document_ids=torch.zeros_like(ids),
                max_anchors=len(anchors),
            )
        return logits.view(len(anchors), num_drafts + 1, -1)[:, 1:]
