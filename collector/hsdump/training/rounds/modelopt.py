"""Rounds as ModelOpt's models predict them. Importing this imports ModelOpt."""

from typing import Any

import modelopt.torch.opt as mto
import torch
from modelopt.torch.speculative.utils import load_vlm_or_llm
from transformers import DynamicCache

from hsdump.training.rounds import base
from hsdump.training.rounds.base import Predictor, Variant
from hsdump.training.rounds.checkpoint import Checkpoint
from hsdump.training.trainers.hooks import replaced


def load_predictor(checkpoint: Checkpoint) -> Predictor:
    mto.enable_huggingface_checkpointing()
    model = load_vlm_or_llm(checkpoint.path, dtype="auto").float()
    kind = _ModelOptEaglePredictor if checkpoint.algorithm == "eagle3" else _ModelOptDflashPredictor
    return kind(model, checkpoint)


class _ModelOptEaglePredictor(Predictor):
    model: Any

    def __init__(self, model: Any, checkpoint: Checkpoint) -> None:
        self.model, config = model, model.eagle_config
        config._attn_implementation = "sdpa"
        model.eagle_module._maybe_init_rope()
        d2t = getattr(model.eagle_module, "d2t", None)
        vocabulary = base.vocabulary_of(d2t, config.draft_vocab_size)
        rope = dict(config.rope_parameters)
        self.trained = Variant(checkpoint.layers, rope, vocabulary, frozenset())

    def logits(
        self,
        ids: torch.Tensor,
        states: torch.Tensor,
        anchors: torch.Tensor,
        num_drafts: int,
        variant: Variant,
    ) -> torch.Tensor:
        model, drafter, norms = self.model, self.model.eagle_module, variant.norms or ()
        head = drafter.lm_head if hasattr(drafter, "lm_head") else model._base_model_lm_head
        embeddings = model._base_model_embeddings(ids.roll(-1)[None])
        positions = torch.arange(len(ids), device=ids.device)[None]
        hidden, cache, steps = drafter.fc(states[None]), DynamicCache(), []
        with (
            base.with_rope(drafter, variant.rope),
            base.residual_norm(drafter.layers[0], base.RESIDUAL_NORM in norms) as prepare,
        ):
            for step in range(num_drafts):  # a round moves one row further with each step
                mask = model._compute_ttt_attention_mask(
                    1, len(ids), step, device=ids.device, dtype=hidden.dtype
                )
                normed, hidden, _ = drafter(
                    prepare(hidden), embeddings, mask, positions, cache, use_cache=True
                )
                steps.append(head(normed[0, anchors - 1 + step]))
                hidden = (normed if base.OUTPUT_NORM in norms else hidden).roll(1, 1)
        return torch.stack(steps, 1)


class _ModelOptDflashPredictor(Predictor):
    model: Any

    def __init__(self, model: Any, checkpoint: Checkpoint) -> None:
        self.model, self.reach = model, model.dflash_swa_window_size
        model.dflash_use_flex_attention = False
        model.dflash_config._attn_implementation = "sdpa"
        model.dflash_module._maybe_init_rotary_emb()
        self.trained = Variant(
            checkpoint.layers,
            dict(model.dflash_module.rotary_emb.config.rope_parameters),
            base.vocabulary_of(None, len(model._base_model_lm_head.weight)),
            window=model.dflash_swa_window_size,
        )

    def logits(
        self,
        ids: torch.Tensor,
        states: torch.Tensor,
        anchors: torch.Tensor,
        num_drafts: int,
        variant: Variant,
    ) -> torch.Tensor:
        model = self.model
        blocks = anchors[None], torch.ones_like(anchors[None], dtype=torch.bool), len(anchors)
        with (
            base.with_rope(model.dflash_module, variant.rope),
            replaced(model, dflash_block_size=num_drafts + 1),
        ):
            hidden = model.dflash_module(
                noise_embedding=model._build_noise_embedding(ids[None], *blocks),
                target_hidden=states[None],
                position_ids=model._build_position_ids(len(ids), anchors[None], ids.device),
                attention_mask=model._build_draft_attention_mask(
                    len(ids), *blocks, states.dtype, ids.device, window=variant.window
                ),
            )
        return model._base_model_lm_head(hidden.view(len(anchors), num_drafts + 1, -1)[:, 1:])
