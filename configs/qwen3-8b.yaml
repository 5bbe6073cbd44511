# An 8B model on one 80 GB GPU. With more GPUs visible, each gets an engine.
# This shape was run with random weights (docs/performance.md); the real weights were not.
#   hsdump run --config configs/qwen3-8b.yaml --input-file chats.jsonl
model: Qwen/Qwen3-8B
output-dir: dumps/qwen3-8b
engine: vllm
layers: eagle3
max-seq-len: 8192
chat-template-kwargs:
  enable_thinking: false
