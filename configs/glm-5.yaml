# NOT RUN. GLM-5 on a node of eight 141 GB GPUs.
# If you add the vendor's --speculative-config, only regenerating uses it.
#
#   hsdump run --config configs/glm-5.yaml --input-file prompts.jsonl
#   hsdump verify dumps/glm-5 --teacher
#   torchrun --nproc-per-node 8 -m hsdump train speculators dumps/glm-5 -- \
#       --save-path drafters/glm-5 --draft-vocab-size 32000 --epochs 3
#   hsdump score drafters/glm-5 --speed -- --tensor-parallel-size 8
#
# Calculated roughly, for 100,000 conversations of 800 tokens (docs/recipes.md):
#   regenerate     6 GPU-hours
#   dump           3 GPU-hours, and 1.2 TB (3.9 TB in bf16)
#   train          3 GPU-hours
model: zai-org/GLM-5-FP8
output-dir: dumps/glm-5
engine: vllm
regenerate: true
max-tokens: 8192
layers: eagle3
dtype: int4
startup-timeout: 7200
vllm-args: --tensor-parallel-size 8 --reasoning-parser glm45 --tool-call-parser glm47
