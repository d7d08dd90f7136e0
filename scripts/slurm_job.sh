#!/usr/bin/env bash
# A sweep on a Ray cluster inside a Slurm allocation. THIS FILE HAS NEVER BEEN RUN.
#   sbatch scripts/slurm_job.sh experiment=safety_ablation out=/shared/results/safety_ablation
# Activate the environment first. A requeued job computes only what is missing.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
set -euo pipefail

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
address="$(getent ahostsv4 "${nodes[0]}" | awk 'NR == 1 {print $1}'):6379"
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN RAY_USAGE_STATS_ENABLED=0

srun --nodes=1 --ntasks=1 --nodelist="${nodes[0]}" ray start --head --port=6379 --include-dashboard=false --block &
for _ in {1..60}; do
    ray status --address="$address" >/dev/null 2>&1 && break
    sleep 2
done
for node in "${nodes[@]:1}"; do
    srun --nodes=1 --ntasks=1 --nodelist="$node" ray start --address="$address" --block &
done

# This script runs on the first node. The others get work as they join.
RAY_ADDRESS="$address" sweeps run "$@"
