"""Read a vLLM wheel's source, and fail if a name that hsdump's plugin or client uses is gone.

python scripts/check_vllm_names.py [VERSION | WHEEL]     # default: the newest release
"""

import ast
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

FIRST_RUNNER = "v1/worker/gpu_model_runner.py"  # gone since 0.35, which the adapter allows for
SECOND_RUNNER = "v1/worker/gpu/model_runner.py"
IMAGE_ROUTE = "entrypoints/scale_out/token_in_token_out/protocol.py"  # needed from 0.32 on
ROUNDS = "entrypoints/generate/base/protocol.py"  # for `score`, which needs 0.32 too
RUNNER = (
    "use_aux_hidden_state_outputs execute_model_state get_model model_memory_usage load_model "
    "intermediate_tensors max_num_tokens model_config device"
)
STATE = "hidden_states aux_hidden_states"
# By file and class: what it must define. A name after "!" must be absent.
NAMES = {
    FIRST_RUNNER: {"GPUModelRunner": f"{RUNNER} input_batch", "ExecuteModelState": STATE},
    SECOND_RUNNER: {
        "GPUModelRunner": f"{RUNNER} pp_handler !input_batch",
        "ExecuteModelState": f"{STATE} input_batch",
    },
    "v1/worker/gpu/input_batch.py": {"InputBatch": "req_ids"},
    "v1/worker/gpu_worker.py": {"Worker": "load_model execute_model model_runner"},
    "v1/worker/cpu_worker.py": {"CPUWorker": "model_runner"},
    "v1/worker/worker_base.py": {
        "WorkerBase": "rank device vllm_config model_config scheduler_config parallel_config"
    },
    "v1/core/sched/output.py": {
        "SchedulerOutput": "scheduled_new_reqs scheduled_cached_reqs num_scheduled_tokens "
        "total_num_scheduled_tokens finished_req_ids",
        "NewRequestData": "req_id prompt_token_ids sampling_params lora_request "
        "num_computed_tokens mm_features",
        "CachedRequestData": "req_ids num_computed_tokens",
    },
    "sampling_params.py": {"SamplingParams": "extra_args"},
    "lora/request.py": {"LoRARequest": "lora_name lora_path"},
    "platforms/interface.py": {"Platform": "is_cpu is_cuda_alike device_name"},
    "model_executor/models/interfaces.py": {
        "SupportsEagle3": "set_aux_hidden_state_layers",
        "EagleModelMixin": "aux_hidden_state_layers _maybe_add_hidden_state",
    },
    "sequence.py": {"IntermediateTensors": "tensors __setitem__"},
    "model_executor/models/utils.py": {"PPMissingLayer": "forward"},
    "model_executor/models/deepseek_v2.py": {"DeepseekV2Model": "layers norm"},
    "model_executor/models/transformers/base.py": {"Base": "model text_config"},
    "model_executor/models/llama.py": {"LlamaModel": "end_layer norm"},
    "model_executor/layers/logits_processor.py": {"LogitsProcessor": "forward"},
    "models/deepseek_v32/nvidia/model.py": {"DeepseekV32Model": "layers use_sequence_parallel"},
    "models/deepseek_v4/nvidia/model.py": {"DeepseekV4Model": "norm"},
    "models/kimi_k3/nvidia/model.py": {"KimiLinearModel": "norm"},
    "model_executor/layers/layernorm.py": {"RMSNorm": "weight variance_epsilon"},
    "config/vllm.py": {
        "VllmConfig": "additional_config speculative_config parallel_config cache_config "
        "compilation_config load_config"
    },
    "config/parallel.py": {
        "ParallelConfig": "worker_cls tensor_parallel_size pipeline_parallel_size "
        "data_parallel_index prefill_context_parallel_size use_sequence_parallel_moe"
    },
    "config/cache.py": {
        "CacheConfig": "cache_dtype enable_prefix_caching kv_sharing_fast_prefill "
        "kv_cache_dtype_skip_layers mamba_ssm_cache_dtype"
    },
    "config/compilation.py": {"CompilationConfig": "pass_config"},
    "config/load.py": {"LoadConfig": "load_format"},
    "config/scheduler.py": {"SchedulerConfig": "max_num_batched_tokens"},
    "config/model.py": {
        "ModelConfig": "model revision dtype quantization hf_overrides hf_config hf_text_config "
        "max_model_len get_hidden_size runner_type skip_tokenizer_init language_model_only"
    },
    "entrypoints/openai/completion/protocol.py": {"CompletionRequest": "cache_salt vllm_xargs"},
    IMAGE_ROUTE: {"GenerateRequest": "token_ids content_parts sampling_params cache_salt"},
    ROUNDS: {
        "PerRequestMetrics": "speculative_decoding",
        "SpeculativeDecodingMetrics": "num_spec_steps num_spec_tokens per_step_accepted "
        "per_step_drafted",
    },
}


def defined_names(source: bytes, class_name: str) -> set[str]:
    """A class's methods and fields, and what it assigns to `self`."""
    names = set()
    for found in ast.parse(source).body:
        if not isinstance(found, ast.ClassDef) or found.name != class_name:
            continue
        for member in found.body:
            if isinstance(member, ast.FunctionDef):
                names.add(member.name)
            elif isinstance(member, ast.AnnAssign):
                names.add(ast.unparse(member.target))
        for node in ast.walk(found):
            stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if stored and ast.unparse(node.value) == "self":
                names.add(node.attr)
    return names


def problems(wheel: Path) -> list[str]:
    found = []
    is_old = bool(re.match(r"vllm\w*-0\.(2\d|3[01])\.", wheel.name))
    with zipfile.ZipFile(wheel) as archive:
        for file, classes in NAMES.items():
            if file in (IMAGE_ROUTE, ROUNDS) and is_old:
                continue
            if f"vllm/{file}" not in archive.namelist():
                found += [] if file == FIRST_RUNNER else [f"{file} is gone"]
                continue
            for class_name, needed in classes.items():
                names = defined_names(archive.read(f"vllm/{file}"), class_name)
                for name in needed.split():
                    if name.startswith("!") == (name.lstrip("!") in names):
                        change = "now exists" if name.startswith("!") else "is gone"
                        found.append(f"{file}: {class_name}.{name.lstrip('!')} {change}")
    return found


def main(wanted: str = "") -> int:
    with tempfile.TemporaryDirectory() as folder:
        wheel = Path(wanted)
        if wheel.suffix != ".whl":
            download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
            release = f"vllm=={wanted}" if wanted else "vllm"
            subprocess.run([*download, "--only-binary=:all:", "-d", folder, release], check=True)
            (wheel,) = Path(folder).iterdir()
        found = problems(wheel)
    print("\n".join(found) or f"{wheel.name} has every name that hsdump uses.")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
