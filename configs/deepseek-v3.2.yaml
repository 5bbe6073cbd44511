# NOT RUN. DeepSeek-V3.2 on a node of eight 141 GB GPUs, which share its attention and its experts.
# vLLM encodes its chats, so vLLM must be installed where you plan.
#
#   hsdump run --config configs/deepseek-v3.2.yaml --input-file prompts.jsonl
#   hsdump verify dumps/deepseek-v3.2 --teacher
#   torchrun --nproc-per-node 8 -m hsdump train speculators dumps/deepseek-v3.2 -- \
#       --save-path drafters/deepseek-v3.2 --draft-vocab-size 32000 --epochs 3
#   hsdump score drafters/deepseek-v3.2 --speed -- --tensor-parallel-size 8
#
# Calculated roughly, for 100,000 conversations of 800 tokens (docs/recipes.md):
#   regenerate     5 GPU-hours
#   dump           2 GPU-hours, and 1.4 TB (4.6 TB in bf16)
#   train          5 GPU-hours
model: deepseek-ai/DeepSeek-V3.2
output-dir: dumps/deepseek-v3.2
engine: vllm
regenerate: true
max-tokens: 8192
layers: eagle3
dtype: int4
startup-timeout: 7200
chat-template-kwargs: {thinking: false}
vllm-args: --data-parallel-size 8 --enable-expert-parallel
