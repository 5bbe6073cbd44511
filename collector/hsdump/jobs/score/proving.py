"""Runs the proof of the round: dumps some replies' states, and gives them to a RoundProver."""

import json
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from tqdm import tqdm

from hsdump.common.errors import EngineDownError, HsdumpError, UsageError, first_line
from hsdump.common.model_facts import ModelFacts
from hsdump.common.options import given_values
from hsdump.common.terminal import log
from hsdump.dataset.dataset import DumpDataset
from hsdump.dataset.dataset import open as open_dump
from hsdump.engines.selection import visible_gpus
from hsdump.engines.vllm.command import require_capturable, vllm_installed
from hsdump.engines.vllm.flags import flag_value
from hsdump.jobs.api import run
from hsdump.jobs.config import RunConfig
from hsdump.jobs.score.asking import ServedReply
from hsdump.jobs.score.drafter import Drafter
from hsdump.jobs.score.options import ScoreConfig
from hsdump.training.rounds.checkpoint import (
    CannotProveError,
    Checkpoint,
    checkpoint_in,
    checkpoint_of_servable,
)
from hsdump.training.rounds.proof import MAX_TOKENS, RoundProof, RoundProver, ServedRounds
from hsdump.training.servable import ServableRecord

MAX_ROUNDS, MAX_ROUNDS_OF_A_REPLY = 6000, 200
MAX_STATE_BYTES = 8 << 30  # in the temporary folder
_ENGINE_SETTINGS = "model", "revision", "trust_remote_code", "lora", "startup_timeout", "engine"


@dataclass(frozen=True)
class ProofJob:
    config: ScoreConfig  # with the target, and with vLLM's flags for it alone
    drafter: Drafter
    target: ModelFacts
    scratch: Path

    def run(self, replies: Sequence[ServedReply]) -> RoundProof:
        """A fault in the proof is its outcome, so that the score is not lost with it."""
        try:
            return self._prove(replies)
        except CannotProveError as error:
            return RoundProof("skipped", str(error))
        except HsdumpError as error:
            return RoundProof("error", str(error))
        except Exception as error:  # a trainer's code can raise anything
            log(traceback.format_exc())
            return RoundProof("error", f"{type(error).__name__}: {first_line(error)}")

    def _prove(self, replies: Sequence[ServedReply]) -> RoundProof:
        if self.config.skip_proofs:
            raise CannotProveError("--skip-proofs is set")
        if any(self.config.temperature):
            raise CannotProveError("it needs greedy sampling")
        checkpoint, facts = self._checkpoint(), self.target
        self._require_engine()
        log(f"Proving the rounds against {checkpoint.path}, as {checkpoint.trainer} reads it.")
        prover = RoundProver(checkpoint, self.drafter.path, facts.num_layers)
        served = self._choose(replies, prover)
        dump = self._dump(served, prover.layers)
        served = [served[int(name)] for name in dump.ids]  # a very short one is not dumped
        if not served:
            raise CannotProveError("no reply was long enough to get states")
        items = tqdm(dump, "Predicting", unit="reply", disable=None, leave=False)
        states = (item["aux_hidden_states"] for item in items)
        return prover.prove(served, states, max(reply.num_drafts for reply in replies))

    def _checkpoint(self) -> Checkpoint:
        drafter, facts = self.drafter, self.target
        if isinstance(drafter.record, ServableRecord):
            return checkpoint_of_servable(Path(drafter.path), drafter.record)
        if drafter.is_whole_model or not drafter.config:
            raise CannotProveError("hsdump predicts the rounds of EAGLE-3 and DFlash only")
        return checkpoint_in(drafter.path, drafter.config, facts.name, facts.num_layers)

    def _require_engine(self) -> None:
        try:
            require_capturable(self._engine_settings().get("vllm_args", []))
        except UsageError as error:
            raise CannotProveError(f"these flags give no states ({error})") from None
        size = 4 * 12 * self.target.num_layers * self.target.hidden_size**2  # if dense, in float32
        if self.config.base_url and not visible_gpus() and size > psutil.virtual_memory().available:
            raise CannotProveError("this machine has no room to compute the target's states")

    def _choose(self, replies: Sequence[ServedReply], prover: RoundProver) -> list[ServedRounds]:
        chosen: list[ServedRounds] = []
        num_rounds, num_tokens = 0, 0
        max_tokens = MAX_STATE_BYTES // (2 * len(prover.layers) * self.target.hidden_size)
        for rounds in filter(None, map(_comparable_rounds, replies)):
            fits = not chosen or num_tokens + len(rounds.ids) <= max_tokens
            if num_rounds < MAX_ROUNDS and fits and prover.can_read(rounds):
                chosen.append(rounds)
                num_rounds += len(rounds.anchors)
                num_tokens += len(rounds.ids)
        if not chosen:
            raise CannotProveError(
                "no reply can be compared: each is shorter than a round, has steps without drafts, "
                f"or has the drafter look back over more than {MAX_TOKENS:,} tokens"
            )
        return chosen

    def _dump(self, served: Sequence[ServedRounds], layers: list[int]) -> DumpDataset:
        """Dump the conversations as `run` does, each under its number."""
        rows, root = self.scratch / "replies.jsonl", self.scratch / "states"
        with rows.open("w") as file:
            for number, each in enumerate(served):
                mask = (np.arange(len(each.ids)) >= each.anchors[0]).astype(int)
                row = {"id": number, "input_ids": each.ids.tolist(), "loss_mask": mask.tolist()}
                print(json.dumps(row), file=file)
        longest = max(len(each.ids) for each in served)
        own = self._engine_settings()
        own |= {"layers": layers, "max_seq_len": self._length_limit(longest), "dismiss": "*"}
        try:
            result = run(RunConfig(input_file=rows, output_dir=root, **own))
        except (EngineDownError, UsageError) as error:
            if not self.config.base_url:
                raise
            # The user's own server may hold the GPU.
            raise CannotProveError(f"no engine could compute the states here: {error}") from None
        if not result.complete:
            raise HsdumpError(f"some replies got no states: `hsdump status {root}` says why")
        return open_dump(root)

    def _length_limit(self, longest: int) -> int:
        """With LongRoPE the limit chooses the factors, which must be those of the server."""
        original = self.target.short_rope_length
        served = flag_value(self.config.vllm_flags, "--max-model-len")
        if not (original and served):
            return longest
        if not served.isdigit():
            raise CannotProveError("with LongRoPE it needs a --max-model-len in digits")
        return max(longest, original + 1) if int(served) > original else longest

    def _engine_settings(self) -> dict[str, Any]:
        given, flags, has_gpu = given_values(self.config), self.config.vllm_flags, visible_gpus()
        settings = {name: given[name] for name in _ENGINE_SETTINGS if name in given}
        if not has_gpu or flag_value(flags, "--dtype") in ("float", "float32"):
            settings["dtype"] = "fp32"
        if self.config.engine != "transformers":
            # Compiling would take longer than these few prefills.
            is_vllm = self.config.engine == "vllm" or flags or (has_gpu and vllm_installed())
            settings["vllm_args"] = ["--enforce-eager", *flags] if is_vllm else []
        return settings | {"num_engines": 1}


def _comparable_rounds(reply: ServedReply) -> ServedRounds | None:
    """Return the first rounds whose drafts were all verified, against tokens that are known."""
    ids, anchors = np.array(reply.question.ids + reply.ids), reply.anchors
    is_whole = (reply.drafted == reply.num_drafts) & (anchors + reply.num_drafts < len(ids))
    kept = np.flatnonzero(is_whole)[:MAX_ROUNDS_OF_A_REPLY]
    if not (reply.is_all_rounds and len(kept)):
        return None
    end = anchors[kept[-1]] + reply.num_drafts + 1
    return ServedRounds(ids[:end], anchors[kept], reply.accepted[kept])
