# NOT RUN. Qwen3-235B on a node of eight 80 GB GPUs.
# A tiny model of this architecture is tested with tensor and expert parallelism.
#
#   hsdump run --config configs/qwen3-235b-moe.yaml --input-file prompts.jsonl
#   hsdump verify dumps/qwen3-235b --teacher
#   torchrun --nproc-per-node 8 -m hsdump train speculators dumps/qwen3-235b -- \
#       --save-path drafters/qwen3-235b --draft-vocab-size 32000 --epochs 3
#   hsdump score drafters/qwen3-235b --speed -- --tensor-parallel-size 8 --enable-expert-parallel
#
# Calculated roughly, for 100,000 conversations of 800 tokens (docs/recipes.md):
#   regenerate     3 GPU-hours
#   dump         1.5 GPU-hours, and 0.8 TB (2.6 TB in bf16)
#   train        1.5 GPU-hours
model: Qwen/Qwen3-235B-A22B
output-dir: dumps/qwen3-235b
engine: vllm
regenerate: true
max-tokens: 8192
layers: eagle3
dtype: int4
startup-timeout: 7200
vllm-args: --tensor-parallel-size 8 --enable-expert-parallel
