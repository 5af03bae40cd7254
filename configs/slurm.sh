#!/bin/bash
# The first node serves and the others train. From the checkout, with its environment active:
#
#     sbatch configs/slurm.sh Qwen/Qwen3-8B --config gsm8k.yaml
#
# A requeued job resumes from its latest checkpoint. The nodes share the checkout and the home directory, which holds
# the server's API key.
#SBATCH --job-name=rlkit
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
model=$1
shift
gpus=$SLURM_GPUS_ON_NODE
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
server=${nodes[0]}
trainers=("${nodes[@]:1}")
port=$((20000 + SLURM_JOB_ID % 5000 * 2))

srun --nodes 1 --ntasks 1 --nodelist "$server" \
  python server.py --model "$model" --host 0.0.0.0 --port "$port" --data_parallel_size "$gpus" &
server_pid=$!
trap 'kill "$server_pid"' EXIT

# SLURM_PROCID is single-quoted so that each node's shell expands it to that node's rank.
# shellcheck disable=SC2016
srun --nodes "${#trainers[@]}" --ntasks "${#trainers[@]}" --exclude "$server" --kill-on-bad-exit \
  bash -c 'exec accelerate launch --machine_rank "$SLURM_PROCID" "$@"' launch \
  --config_file configs/accelerate/zero3.yaml --num_machines "${#trainers[@]}" \
  --num_processes $((gpus * ${#trainers[@]})) --main_process_ip "${trainers[0]}" --main_process_port $((port + 1)) \
  rlkit.py --model_name_or_path "$model" --output_dir "runs/slurm-$SLURM_JOB_ID" --resume_from_checkpoint true \
  --vllm_mode server --vllm_server_host "$server" --vllm_server_port "$port" --vllm_server_timeout 1800 "$@"
