"""A deliberate mistake that hsdump has no flag for: speculators' files, normed once too early."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import hsdump


def write_wrong_norm(dump: Path, folder: Path) -> None:
    """Copy the dump's files, with the last state after the norm where it should be before."""
    normed = {
        tuple(item["input_ids"].tolist()): item["hidden_states"] for item in hsdump.open(dump)
    }
    folder.mkdir(exist_ok=True)
    for path in (dump / "hidden_states").iterdir():
        tensors = load_file(path)
        last = normed[tuple(tensors["token_ids"].tolist())]
        states = torch.cat([tensors["hidden_states"][:, :-1], last[:, None]], dim=1)
        save_file(tensors | {"hidden_states": states}, folder / path.name)
