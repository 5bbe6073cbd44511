"""vLLM's speculators. It numbers layers as hsdump does."""

import io
from pathlib import Path

import numpy as np

from hsdump.dump.settings import DumpSettings
from hsdump.trainers.base import Advice, DraftVocabulary, Sizes, VocabTrainer, torch_bytes


class SpeculatorsTrainer(VocabTrainer):
    name = "speculators"
    formats = ("speculators",)
    keeps_vocabulary_in_dump = True

    def advise(self, root: Path, settings: DumpSettings, sizes: Sizes) -> Advice:
        flags = [
            ["--verifier-name-or-path", settings.model],
            ["--data-path", str(root)],
            ["--target-layer-ids", *map(str, settings.layers)],
            ["--total-seq-len", str(settings.max_seq_len)],
            ["--on-missing", "raise"],  # its default asks a server for a missing file
        ]
        if not settings.spec.codec.is_plain:  # without it the scales are ignored
            flags.append(["--hidden-states-backend", settings.dtype])
        return Advice("Train with `python -m speculators.train` and these flags:", flags)

    def vocabulary_files(
        self, vocabulary: DraftVocabulary, folder: Path, *, in_own_dump: bool
    ) -> tuple[dict[Path, bytes], Advice]:
        size = len(vocabulary.token_ids)
        d2t_path, t2d_path = folder / f"d2t-{size}.npy", folder / f"t2d-{size}.npy"
        flags = [
            ["--draft-vocab-size", str(size)],
            ["--d2t-path", str(d2t_path)],
            ["--t2d-path", str(t2d_path)],
        ]
        files = {d2t_path: _numpy_bytes(vocabulary.d2t), t2d_path: _numpy_bytes(vocabulary.t2d)}
        if in_own_dump:  # lets the trainer choose other sizes; elsewhere ModelOpt might load it
            seen = np.flatnonzero(vocabulary.counts)
            frequencies = dict(zip(seen.tolist(), vocabulary.counts[seen].tolist(), strict=True))
            files[folder / "token_freq.pt"] = torch_bytes(frequencies)
        return files, Advice("Add these to speculators' flags:", flags)


def _numpy_bytes(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()
