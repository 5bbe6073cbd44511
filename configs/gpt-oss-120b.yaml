# NOT RUN. gpt-oss-120b, with an engine on each 80 GB GPU.
# Its template prints the date, and the dump keeps that of its first run.
#
#   hsdump run --config configs/gpt-oss-120b.yaml --input-file prompts.jsonl
#   hsdump verify dumps/gpt-oss-120b --teacher
#   torchrun --nproc-per-node 8 -m hsdump train speculators dumps/gpt-oss-120b -- \
#       --save-path drafters/gpt-oss-120b --draft-vocab-size 32000 --epochs 3
#   hsdump score drafters/gpt-oss-120b --speed -- --tensor-parallel-size 2
#
# Calculated roughly, for 100,000 conversations of 800 tokens (docs/recipes.md):
#   regenerate   0.7 GPU-hours
#   dump         0.3 GPU-hours, and 0.5 TB (1.8 TB in bf16)
#   train        0.7 GPU-hours
model: openai/gpt-oss-120b
output-dir: dumps/gpt-oss-120b
engine: vllm
regenerate: true
max-tokens: 8192
layers: eagle3
dtype: int4
startup-timeout: 7200
chat-template-kwargs: {reasoning_effort: medium}
vllm-args: --gpu-memory-utilization 0.95 --max-num-batched-tokens 8192
