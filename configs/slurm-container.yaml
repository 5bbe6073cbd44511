# NOT RUN. Qwen3-235B on whole Slurm nodes, each with two engines of four GPUs.
# The tasks run in an image from kubernetes/Dockerfile.
#
#   hsdump submit --config configs/slurm-container.yaml
#
# qwen3-235b-moe.yaml has the commands to train and score, and the calculated costs.
model: Qwen/Qwen3-235B-A22B-FP8
input_file: /shared/data/chats
output_dir: /shared/dumps/qwen3-235b
engine: vllm
regenerate: true
dtype: int4
vllm_args: --tensor-parallel-size 4

tasks: 8
partition: gpu
gpus_per_task: 8
time: 8:00:00
sbatch_option: [exclusive]
mem: 0  # all of the node's
setup: export HF_HOME=/shared/huggingface
# The dump and the model must have the same paths inside the container as outside.
container: apptainer exec --nv --bind /shared /shared/images/hsdump.sif
