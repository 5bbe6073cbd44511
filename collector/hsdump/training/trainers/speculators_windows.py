"""How far speculators' drafters look, and the hook that lets a DFlash block cross a cut."""

import contextlib
from collections.abc import Iterator
from typing import Any

from speculators.models.dflash import core as dflash

from hsdump.dataset.dataset import Item
from hsdump.training.trainers import speculators
from hsdump.training.trainers.hooks import hook_point, replaced
from hsdump.training.trainers.launch import Reach

BLOCK_FAMILY = "dflash", "dflash2", "dspark", "xpress"
_ANCHORS = "anchor_mask"


def reach_of(drafter: Any, algorithm: str, ttt_steps: int) -> Reach:
    """Read the reach from a built drafter, whose config may come from flags or from a file.

    P-EAGLE samples its chains over the whole batch, and MTP has full attention: neither is cut.
    """
    if algorithm == "eagle3" and not hook_point(drafter, "uses_full_attn"):
        # Each layer looks back from the one below, and each step starts a row earlier.
        return Reach(len(drafter.layers) * (drafter.sliding_window - 1) + ttt_steps, after=0)
    if algorithm not in BLOCK_FAMILY:
        return Reach()
    block = hook_point(drafter, "block_size")
    # This XPress can take a label from beyond the last trained token.
    reads_on = algorithm == "xpress" and drafter.config.sample_from_anchor
    if hook_point(drafter, "uses_full_attn") or reads_on:
        return Reach(after=block)
    # Every layer reads the target's states, so layers add nothing. A block that runs past the end
    # of its piece must find only untrained rows in the next one.
    return Reach(max(drafter.sliding_window, block), after=block)


def to_block_sample(item: Item) -> dict[str, Any]:
    masks = {"loss_mask": item["label_mask"], _ANCHORS: item["loss_mask"]}
    return speculators.to_sample(item) | masks


@contextlib.contextmanager
def own_anchors(drafter: Any) -> Iterator[None]:
    """Start blocks only on a piece's own tokens.

    speculators has one mask for both where a block may start and which of its tokens count. With
    that alone, the blocks just before a cut would lose their ends.
    """
    select, current = hook_point(dflash, "select_anchors"), {}

    def take_mask(_: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        current[_ANCHORS] = kwargs.get(_ANCHORS, kwargs["loss_mask"])  # an empty batch has none
        return args, {key: value for key, value in kwargs.items() if key != _ANCHORS}

    with (
        drafter.register_forward_pre_hook(take_mask, with_kwargs=True),
        replaced(dflash, select_anchors=lambda _, *others: select(current[_ANCHORS], *others)),
    ):
        yield
