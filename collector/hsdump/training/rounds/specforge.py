"""Rounds as SpecForge's models predict them. Importing this imports SpecForge."""

import copy
from pathlib import Path
from typing import Any

import torch
from specforge.algorithms.common.dflash_family_model import OnlineDFlashModel
from specforge.modeling.auto import AutoDraftModel, AutoDraftModelConfig

from hsdump.common.errors import HsdumpError
from hsdump.dataset.teacher.target import TargetFiles
from hsdump.dataset.teacher.weight_files import WeightFiles
from hsdump.training.rounds import base
from hsdump.training.rounds.base import Predictor, Variant
from hsdump.training.rounds.checkpoint import Checkpoint
from hsdump.training.trainers.hooks import replaced
from hsdump.training.trainers.launch import load_tensors
from hsdump.training.trainers.specforge import STATE_FILE, draft_config_of


def load_predictor(checkpoint: Checkpoint) -> Predictor:
    config = AutoDraftModelConfig.from_file(draft_config_of(checkpoint.path))
    if checkpoint.algorithm != "eagle3":  # whose attention is SpecForge's own
        config._attn_implementation = "sdpa"
    model, teacher = AutoDraftModel.from_config(config).float(), TargetFiles(checkpoint.teacher)
    weights = _read_weights(checkpoint.path)
    if checkpoint.algorithm == "eagle3":  # checkpoints lack what is frozen
        frozen = {"embed_tokens.weight": teacher.embeddings(), "d2t": model.d2t, "t2d": model.t2d}
        weights = frozen | weights
    if missing := model.load_state_dict(weights, strict=False).missing_keys:
        raise HsdumpError(f"{checkpoint.path} lacks {missing[0]}")
    if checkpoint.algorithm == "eagle3":
        return _SpecForgeEaglePredictor(model, checkpoint)
    return _SpecForgeDflashPredictor(model, checkpoint, teacher)


def _read_weights(path: str) -> dict[str, torch.Tensor]:
    if Path(path, STATE_FILE).exists():
        return dict(load_tensors(Path(path, STATE_FILE))["draft_state_dict"])
    files = WeightFiles(path)  # what `specforge export` wrote
    return {name: files.read(name) for name in files.names}


class _SpecForgeEaglePredictor(Predictor):
    model: Any

    def __init__(self, model: Any, checkpoint: Checkpoint) -> None:
        self.model = model
        self.trained = Variant(
            checkpoint.layers,
            dict(model.config.rope_parameters),
            base.vocabulary_of(model.d2t, model.draft_vocab_size),
            frozenset([base.LAYER_NORMS] if model.fc_norm else []),
        )

    def logits(
        self,
        ids: torch.Tensor,
        states: torch.Tensor,
        anchors: torch.Tensor,
        num_drafts: int,
        variant: Variant,
    ) -> torch.Tensor:
        model, norms, length = self.model, variant.norms or (), len(ids)
        with replaced(model, fc_norm=model.fc_norm if base.LAYER_NORMS in norms else None):
            hidden = model.project_hidden_states(states[None])
        mask = model.prepare_decoder_attention_mask(None, hidden, 1, length, 0)
        positions = torch.arange(length, device=ids.device)[None]
        cache: list[list[torch.Tensor]] = [[], []]
        steps = []
        with (
            replaced(model.midlayer.self_attn, rotary_emb=self._rotary(variant, ids, num_drafts)),
            base.residual_norm(model.midlayer, base.RESIDUAL_NORM in norms) as prepare,
        ):
            for step in range(num_drafts):  # row t has the states of token t
                embeddings = model.embed_input_ids(ids.roll(-1 - step)[None])
                hidden = model.backbone(embeddings, prepare(hidden), cache, mask, positions)
                steps.append(model.compute_logits(hidden[0, anchors - 1]))
                if base.OUTPUT_NORM in norms:
                    hidden = model.norm(hidden)
        return torch.stack(steps, 1)

    def _rotary(self, variant: Variant, ids: torch.Tensor, num_drafts: int) -> Any:
        attention = self.model.midlayer.self_attn
        if variant.rope == self.trained.rope:
            return attention.rotary_emb
        config = copy.copy(attention.config)
        config.rope_parameters = dict(variant.rope)
        with replaced(
            attention,
            config=config,
            max_position_embeddings=len(ids) + num_drafts,  # it makes a table of that size
            rope_scaling=None,
            rotary_emb=None,
        ):
            attention._init_rope()
            return attention.rotary_emb.to(ids.device)


class _SpecForgeDflashPredictor(Predictor):
    model: Any

    def __init__(self, drafter: Any, checkpoint: Checkpoint, teacher: TargetFiles) -> None:
        head = teacher.teacher().head.float()
        self.model = OnlineDFlashModel(
            drafter,
            target_lm_head=torch.nn.Embedding.from_pretrained(head),  # it only holds the weight
            target_embed_tokens=torch.nn.Embedding.from_pretrained(teacher.embeddings().float()),
            mask_token_id=drafter.mask_token_id,
            attention_backend="sdpa",
        )
        self.trained = Variant(
            checkpoint.layers,
            dict(drafter.config.rope_parameters),
            base.vocabulary_of(None, len(head)),
            window=drafter.sliding_window,
        )
        if "full_attention" not in drafter.layer_types:
            self.reach = drafter.sliding_window

    def logits(
        self,
        ids: torch.Tensor,
        states: torch.Tensor,
        anchors: torch.Tensor,
        num_drafts: int,
        variant: Variant,
    ) -> torch.Tensor:
        model = self.model
        chosen = anchors[None], torch.ones_like(anchors[None], dtype=torch.bool)
        with (
            base.with_rope(model.draft_model, variant.rope),
            replaced(model.draft_model, sliding_window=variant.window),
            replaced(model, block_size=num_drafts + 1, _sample_anchor_positions=lambda *_: chosen),
        ):
            *_, hidden = model._forward_draft_blocks(ids[None], states[None], None)
        return hidden.view(len(anchors), num_drafts + 1, -1)[:, 1:] @ model.lm_head.weight.T
