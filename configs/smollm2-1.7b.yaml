# SmolLM2-1.7B on one 80 GB GPU: a whole job in minutes, to try your machine.
#
#   hsdump run --config configs/smollm2-1.7b.yaml --input-file prompts.jsonl
#   hsdump verify dumps/smollm2-1.7b --reference
#   hsdump train speculators dumps/smollm2-1.7b -- \
#       --save-path drafters/smollm2-1.7b --draft-vocab-size 16384 --epochs 3
#   hsdump score drafters/smollm2-1.7b --speed
#
# Measured on one H100 at commit 9b72844, for 10,688 prompts, without start-up (docs/performance.md):
#   regenerate  0.034 GPU-hours
#   dump        0.006 GPU-hours, and 14 GiB (47 GiB in bf16)
#   train       0.045 GPU-hours, while a second drafter shared the GPU
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
output-dir: dumps/smollm2-1.7b
engine: vllm
regenerate: true
temperature: 0.6
max-tokens: 512
layers: eagle3
dtype: int4
max-seq-len: 1024
