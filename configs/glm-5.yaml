# NOT RUN. One node of eight 141 GB GPUs. Leave out the vendor's --speculative-config.
#   hsdump run --config configs/glm-5.yaml --input-file chats.jsonl
model: zai-org/GLM-5-FP8
output-dir: dumps/glm-5
engine: vllm
layers: eagle3
max-seq-len: 8192
startup-timeout: 7200
vllm-args: --tensor-parallel-size 8 --reasoning-parser glm45 --tool-call-parser glm47
