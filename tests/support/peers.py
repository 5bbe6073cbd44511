"""Folders in the trainers' layouts, written with torch, safetensors and datasets alone."""

import functools

import torch
from safetensors.torch import save_file
from transformers import AutoModel

from support.dumps import ROWS
from support.models import tiny_model


@functools.cache
def _states():
    """For each row: hs[0] to hs[L - 1], then the last state before the norm and after it."""
    model, found, norm_inputs = AutoModel.from_pretrained(tiny_model()), [], []
    model.norm.register_forward_pre_hook(lambda _, inputs: norm_inputs.append(inputs[0]))
    for row in ROWS[:4]:
        with torch.no_grad():
            output = model(torch.tensor([row["input_ids"]]), output_hidden_states=True)
        found.append(torch.cat([*output.hidden_states[:-1], norm_inputs.pop(), output[0]]))
    return found


def write_peer(root, format, layers=(2, 4, 5), wrong_norm=False, **extra):
    """Four conversations. Returns each one's [T, A, H] and its last state."""
    (root / ("hidden_states" if format == "speculators" else "part")).mkdir(parents=True)
    written = []
    for number, (row, states) in enumerate(zip(ROWS, _states(), strict=False)):
        aux = states[list(layers)].transpose(0, 1).contiguous()
        last = states[-2 if (format == "speculators") != wrong_norm else -1].clone()
        written.append((aux, last))
        tokens = {key: torch.tensor(row[key]) for key in ("input_ids", "loss_mask")}
        if format == "speculators":
            joined = torch.cat([aux, last[:, None]], dim=1)
            path = root / "hidden_states" / f"hs_{number}.safetensors"
            save_file({"hidden_states": joined, "token_ids": tokens["input_ids"]}, path)
            continue
        flat = aux.flatten(1)
        document = {
            "modelopt": {"aux_hidden_states": flat, "hidden_states": last},
            "specforge": {"aux_hidden_state": flat[None], "hidden_state": last[None]},
            "specforge-dflash": {"hidden_states": flat[None]},
            "eagle": {"hidden_state": last},
        }[format]
        suffix = ".pt" if format == "modelopt" else ".ckpt"
        torch.save(tokens | document | extra, root / "part" / f"{row['id']}{suffix}")
    if format == "speculators":
        from datasets import Dataset

        columns = {key: [row[key] for row in ROWS[:4]] for key in ("input_ids", "loss_mask")}
        Dataset.from_dict(columns).with_format("torch").save_to_disk(root)
    return written
