"""The choices of `--dtype`. `--help` imports every codec, so they take torch from `common.lazy`."""

from typing import Annotated

from hsdump.common.options import OneOf
from hsdump.store.codecs.base import Codec
from hsdump.store.codecs.fp8 import Fp8
from hsdump.store.codecs.int4 import Int4
from hsdump.store.codecs.plain import Plain

CODECS: dict[str, Codec] = {
    codec.name: codec
    for codec in (Plain("bf16"), Plain("fp16", overflows=True), Plain("fp32"), Fp8(), Int4())
}
CodecName = Annotated[str, OneOf(CODECS)]
