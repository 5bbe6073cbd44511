# hsdump submit --config configs/slurm.yaml
# `run` and `plan` take this file too, and pass over Slurm's settings.
model: Qwen/Qwen3-8B
input_file: /shared/data/chats
output_dir: /shared/dumps/qwen3-8b
engine: vllm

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
