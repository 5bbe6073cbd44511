# NOT RUN. Qwen3-8B on Slurm, in 64 tasks of one GPU. `run` and `plan` take this file too.
#
#   hsdump submit --config configs/slurm.yaml
#   hsdump status --watch /shared/dumps/qwen3-8b
#
# qwen3-8b.yaml has the commands to train and score, and the calculated costs.
model: Qwen/Qwen3-8B
input_file: /shared/data/chats
output_dir: /shared/dumps/qwen3-8b
engine: vllm
regenerate: true
dtype: int4

tasks: 64
partition: gpu
account: research
gpus_per_task: 1
cpus_per_task: 8
mem: 64G
time: 4:00:00
sbatch_option: [qos=preemptible]
setup: |
  module load cuda
  export HF_HOME=/shared/huggingface
