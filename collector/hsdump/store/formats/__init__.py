"""The choices of `--format`. `--help` imports them all, so they take torch from `common.lazy`."""

from typing import Annotated

from hsdump.common.options import OneOf
from hsdump.store.formats.base import Format
from hsdump.store.formats.shards import Shards
from hsdump.store.formats.speculators import Speculators
from hsdump.store.formats.torch_files import Eagle, ModelOpt, SpecForge, SpecForgeDflash

FORMATS: dict[str, type[Format]] = {
    kind.name: kind for kind in (Eagle, ModelOpt, Shards, SpecForge, SpecForgeDflash, Speculators)
}
FormatName = Annotated[str, OneOf(FORMATS)]
