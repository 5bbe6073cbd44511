"""Helpers for planner tests: a model folder without weights, rows, and commits without states."""

import json

import numpy as np
from safetensors.numpy import save_file

from hsdump.common.options import given_values, split
from hsdump.jobs.config import RunConfig
from hsdump.prepare.plan import planner
from hsdump.store.dump.folder import Dump, Failure
from hsdump.store.dump.plan import Plan
from hsdump.store.dump.status import row_statuses
from support.masks import save_byte_tokenizer

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
VOCAB_SIZE, MAX_POSITIONS = 300, 1024
ROW_BYTES = 4 * 16 * 2  # three aux layers and the final state, 16 wide, in bf16


def make_plan(config):
    return planner.make_plan(split(planner.PlanSettings, given_values(config)))


def save_model(folder, template=TEMPLATE):
    save_byte_tokenizer(folder, template=template)
    config = {
        "model_type": "llama",
        "num_hidden_layers": 8,
        "hidden_size": 16,
        "num_attention_heads": 2,
        "vocab_size": VOCAB_SIZE,
        "max_position_embeddings": MAX_POSITIONS,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def chat(text, **columns):
    turns = [{"role": "user", "content": "Say it."}, {"role": "assistant", "content": str(text)}]
    return columns | {"messages": turns}


def ask(*texts, **columns):
    """A chat of these texts, the user's and the assistant's in turn."""
    roles = ("user", "assistant")
    return columns | {
        "messages": [{"role": roles[n % 2], "content": t} for n, t in enumerate(texts)]
    }


def tokens(ids, mask=None, **columns):
    return columns | {"input_ids": list(ids), "loss_mask": mask or [1] * len(ids)}


class Job:
    """An input file and its dump."""

    def __init__(self, model, folder):
        self.model, self.input, self.root = model, folder / "rows.jsonl", folder / "dump"

    def write(self, rows):
        lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
        self.input.write_text("".join(line + "\n" for line in lines))

    def config(self, **flags):
        return RunConfig(
            **{"model": self.model, "input_file": self.input, "output_dir": self.root} | flags
        )

    def plan(self, rows=None, **flags):
        if rows is not None:
            self.write(rows)
        return make_plan(self.config(**flags))

    def argv(self, *more):
        flags = "--model", self.model, "--input-file", self.input, "--output-dir", self.root
        return ["plan", *map(str, (*flags, *more))]

    def rows(self, *keys):
        lines = list(row_statuses(self.root))
        return [tuple(line[key] for key in keys) for line in lines] if keys else lines

    def conversations(self):
        """By index."""
        plan = Plan(self.root)
        found = [c for unit in range(len(plan.units)) for c in plan.read_unit(unit)]
        return sorted(found, key=lambda conversation: conversation.index)

    def commit(self, unit, failing=()):
        """Leave a shard that only says which conversations it has."""
        dump = Dump(self.root)
        indexes = [c.index for c in Plan(self.root).read_unit(unit)]
        for index in set(indexes) & set(failing):
            dump.record_failure(index, Failure(unit, "refused", "the server said no"))
        if present := [index for index in indexes if index not in failing]:
            dump.format.commit_path(unit).parent.mkdir(exist_ok=True)
            save_file({"conversation_index": np.array(present)}, dump.format.commit_path(unit))
