"""Whether a feed gives the states that a dump holds, or will hold."""

from collections.abc import Sequence
from dataclasses import dataclass

from hsdump.common.errors import UsageError
from hsdump.dataset.feed_protocol import FeedInfo
from hsdump.store.dump.folder import Dump
from hsdump.store.dump.likeness import LAYERS, Maker


@dataclass(frozen=True)
class FeedMatch:
    dumps: Sequence[Dump]
    layers: tuple[int, ...]  # that are read, which may be fewer than the dumps have

    def __call__(self, info: FeedInfo, name: str) -> None:
        theirs = Maker(name, info.settings, info.engine, info.tokenizer, info.images)
        for dump in self.dumps:
            ours = Maker.of(dump)
            if ours.images and not theirs.images:
                raise UsageError(f"{dump.root} has images: start {name} with --images")
            if info.settings.layers == self.layers:
                ours.facts[LAYERS] = theirs.facts[LAYERS]
            if lines := list(ours.differences(theirs)):
                lead = f"{dump.root} and {name} differ. Start the feed with the dump's settings:"
                raise UsageError("\n".join([lead, *lines]))
