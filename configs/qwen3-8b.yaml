# Qwen3-8B with thinking off. Each visible 80 GB GPU gets an engine.
# This shape has been run with random weights, but not with the real ones.
#
#   hsdump run --config configs/qwen3-8b.yaml --input-file prompts.jsonl
#   hsdump verify dumps/qwen3-8b --reference
#   torchrun --nproc-per-node 8 -m hsdump train speculators dumps/qwen3-8b -- \
#       --save-path drafters/qwen3-8b --draft-vocab-size 32000 --epochs 3
#   hsdump score drafters/qwen3-8b --speed
#
# Calculated, for 100,000 conversations of 800 tokens (docs/recipes.md):
#   regenerate   1.1 GPU-hours
#   dump         0.5 GPU-hours, and 0.8 TB (2.6 TB in bf16)
#   train        1.5 GPU-hours
model: Qwen/Qwen3-8B
output-dir: dumps/qwen3-8b
engine: vllm
regenerate: true
max-tokens: 8192
layers: eagle3
dtype: int4
chat-template-kwargs:
  enable_thinking: false
