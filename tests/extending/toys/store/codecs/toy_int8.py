"""A toy codec: int8 values, and a float16 scale for each token and slot."""

from hsdump.store.codecs.base import CODECS, Codec, Part, peak


class ToyInt8(Codec):
    name = "toy8"
    cosine_loss = 0.001

    def parts(self, num_slots, hidden_size, num_last):
        # Flat, so that nothing can rely on the stored shape being that of the states.
        return [Part("", "int8", (num_slots * hidden_size,)), Part("_step", "fp16", (num_slots, 1))]

    def encode(self, states, parts, peaks):
        values, steps = parts[0].unflatten(1, (len(states), -1)), parts[1]
        for slot, source in enumerate(states):
            peaks[:, slot] = peak(source)
            steps[:, slot, 0] = peaks[:, slot] / 126
            values[:, slot] = (source.float() / steps[:, slot].float()).round()

    def decode(self, parts, hidden_size):
        return parts[0].unflatten(1, (-1, hidden_size)).float() * parts[1].float()


CODECS.add(ToyInt8.name, ToyInt8())
