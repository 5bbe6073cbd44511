"""Let vLLM answer the held-out prompts with a drafter, and save its count of accepted tokens."""

import json
import os
import sys
from pathlib import Path

from hsdump.engines.vllm.command import serve_environment


def main(model: str, drafter: str, held_out: str, result_file: str) -> None:
    os.environ.update(serve_environment([]) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
    from vllm import LLM, SamplingParams

    prompts, replies = [], []
    for line in Path(held_out).read_text().splitlines():
        row = json.loads(line)
        start = row["loss_mask"].index(1)
        prompts.append({"prompt_token_ids": row["input_ids"][:start]})
        replies.append(row["input_ids"][start : start + sum(row["loss_mask"])])
    engine = LLM(
        model,
        dtype="float32",
        max_model_len=256,
        enforce_eager=True,
        disable_log_stats=False,
        speculative_config={"method": "eagle3", "model": drafter, "num_speculative_tokens": 1},
    )
    sampling = [SamplingParams(temperature=0, max_tokens=len(reply)) for reply in replies]
    outputs = [list(result.outputs[0].token_ids) for result in engine.generate(prompts, sampling)]
    metrics = {m.name: m.value for m in engine.get_metrics() if hasattr(m, "value")}
    drafted = metrics["vllm:spec_decode_num_draft_tokens"]
    result = {
        "drafted": drafted,
        "acceptance": metrics["vllm:spec_decode_num_accepted_tokens"] / drafted,
        "same_replies": sum(new == old for new, old in zip(outputs, replies, strict=True)),
        "replies": len(replies),
    }
    Path(result_file).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
