# NOT RUN. A large mixture of experts on a node of eight 80 GB GPUs.
# A tiny model of this architecture is tested with tensor parallelism 2, on the CPU.
#   hsdump run --config configs/qwen3-235b-moe.yaml --input-file chats.jsonl
model: Qwen/Qwen3-235B-A22B
output-dir: dumps/qwen3-235b
engine: vllm
layers: eagle3
max-seq-len: 8192
startup-timeout: 7200
vllm-args: --tensor-parallel-size 8 --enable-expert-parallel
