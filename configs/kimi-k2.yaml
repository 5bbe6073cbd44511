# NOT RUN. One engine on two nodes of eight 141 GB GPUs. The dump must be on shared storage.
#   hsdump submit --config configs/kimi-k2.yaml --input-file chats.jsonl
model: moonshotai/Kimi-K2-Instruct
output-dir: dumps/kimi-k2
engine: vllm
layers: eagle3
max-seq-len: 8192
startup-timeout: 7200
trust-remote-code: true
nodes-per-task: 2
vllm-args: >-
  --data-parallel-size 16 --enable-expert-parallel
  --max-num-batched-tokens 8192 --gpu-memory-utilization 0.85
