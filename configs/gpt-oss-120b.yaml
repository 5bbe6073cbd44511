# NOT RUN. An engine on each 80 GB GPU. Its template prints the date, which the dump keeps.
#   hsdump run --config configs/gpt-oss-120b.yaml --input-file chats.jsonl
model: openai/gpt-oss-120b
output-dir: dumps/gpt-oss-120b
engine: vllm
layers: eagle3
max-seq-len: 8192
startup-timeout: 7200
chat-template-kwargs: {reasoning_effort: medium}
vllm-args: --gpu-memory-utilization 0.95 --max-num-batched-tokens 8192
