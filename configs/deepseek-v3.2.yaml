# NOT RUN. One node of eight 141 GB GPUs, with attention and experts spread over all.
# Its chats are encoded by vLLM, so that must be installed where you plan.
#   hsdump run --config configs/deepseek-v3.2.yaml --input-file chats.jsonl
model: deepseek-ai/DeepSeek-V3.2
output-dir: dumps/deepseek-v3.2
engine: vllm
layers: eagle3
max-seq-len: 8192
startup-timeout: 7200
chat-template-kwargs: {thinking: false}
vllm-args: --data-parallel-size 8 --enable-expert-parallel
