# NOT RUN. Kimi-K2, with one engine on two nodes of eight 141 GB GPUs.
# The dump must be on shared storage. To score, first start the `vllm serve` line that `train`
# prints on two nodes, as docs/score.md says for a server of your own.
#
#   hsdump submit --config configs/kimi-k2.yaml --input-file prompts.jsonl
#   hsdump verify dumps/kimi-k2 --teacher --trust-remote-code
#   torchrun --nproc-per-node 8 -m hsdump train speculators dumps/kimi-k2 -- \
#       --save-path drafters/kimi-k2 --draft-vocab-size 32000 --epochs 3 --trust-remote-code
#   hsdump score drafters/kimi-k2 --base-url http://localhost:8000/v1 --trust-remote-code
#
# Calculated roughly, for 100,000 conversations of 800 tokens (docs/recipes.md):
#   regenerate     5 GPU-hours
#   dump           2 GPU-hours, and 1.4 TB (4.6 TB in bf16)
#   train          5 GPU-hours
model: moonshotai/Kimi-K2-Instruct
output-dir: dumps/kimi-k2
engine: vllm
regenerate: true
max-tokens: 8192
layers: eagle3
dtype: int4
startup-timeout: 7200
trust-remote-code: true
nodes-per-task: 2
vllm-args: >-
  --data-parallel-size 16 --enable-expert-parallel
  --max-num-batched-tokens 8192 --gpu-memory-utilization 0.85
