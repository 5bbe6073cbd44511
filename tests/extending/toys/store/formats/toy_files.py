"""A toy format: a safetensors file for each conversation, with the normed last state first."""

from hsdump.store.containers.checksums import check_safetensors
from hsdump.store.containers.safetensors import TensorFile
from hsdump.store.formats.contents import EncodedStates, safetensors_contents
from hsdump.store.formats.per_conversation import FilePerConversation
from hsdump.store.states.layout import POST, Plane
from hsdump.store.states.stored import Stored


class ToyFiles(FilePerConversation):
    name = "toy"
    suffix = ".toy"

    @classmethod
    def planes(cls, spec, norm_is_derivable):
        return [Plane("all", (POST, *spec.layer_slots), "stacked")]

    @classmethod
    def contents(cls, layout, conversation):
        tables = {"ids": conversation.input_ids, "mask": conversation.loss_mask}
        return safetensors_contents(layout, len(conversation), tables, id=conversation.id)

    def read_file(self, path, norm):
        encoded = EncodedStates(file := TensorFile(path), "all")
        states, tokens = encoded.read(), (file.read("ids"), file.read("mask"))
        return Stored(
            path, file.facts["id"], *tokens, encoded.dtype, states[:, 1:], None, states[:, 0]
        )

    @classmethod
    def check_bytes(cls, path, *, foreign=False):
        check_safetensors(path, foreign=foreign)
