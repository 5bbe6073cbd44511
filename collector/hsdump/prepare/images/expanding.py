"""From a chat with placeholders to the tokens that the model sees."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from hsdump.prepare.chat.spans import Span
from hsdump.prepare.images.processor import Expansion
from hsdump.prepare.rows.conversation import LoadedImage, unsupported
from hsdump.store.states.images import Image, ImagePrompt


class ExpandedText:
    """The text is expanded and not the ids, since an expansion's ends may join their neighbours."""

    def __init__(self, text: str, places: Sequence[Span], expansions: Sequence[Expansion]) -> None:
        self._ends, self._expansions = [end for _, end in places], expansions
        pairs = list(zip(places, expansions, strict=True))
        self._growth = [
            0,
            *accumulate(len(new.text) - (end - start) for (start, end), new in pairs),
        ]
        self.places = list(map(self.moved, places))
        starts = [0, *self._ends]
        pieces = (
            text[at:start] + new.text for at, ((start, _), new) in zip(starts, pairs, strict=False)
        )
        self.text = "".join(pieces) + text[starts[-1] :]

    def moved(self, span: Span) -> Span:
        start, end = (at + self._growth[bisect_right(self._ends, at)] for at in span)
        return start, end

    def images(
        self, loaded: Sequence[LoadedImage], ranges: Sequence[slice], is_image: np.ndarray
    ) -> tuple[Image, ...]:
        """`ranges` are the tokens of `places`. An image is from its first token to its last."""
        images = []
        for each, tokens, expansion in zip(loaded, ranges, self._expansions, strict=True):
            if not len(own := np.flatnonzero(is_image[tokens])):
                raise unsupported("the processor gives an image none of the model's image tokens")
            start, count = tokens.start + int(own[0]), int(own[-1] - own[0]) + 1
            images.append(Image(each.hash, each.num_bytes, start, count, expansion.grid))
        return tuple(images)


def cut_prompt(
    prompt: ImagePrompt, own_mask: np.ndarray, kept_mask: np.ndarray
) -> ImagePrompt | None:
    """For a conversation that is cut after a trained token, and so never inside an image."""
    end = np.flatnonzero(own_mask)[: kept_mask.sum()][-1] + 1
    images = tuple(image for image in prompt.images if image.start < len(kept_mask))
    return replace(prompt, token_ids=prompt.token_ids[:end], images=images) if images else None
