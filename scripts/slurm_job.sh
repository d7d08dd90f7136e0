#!/usr/bin/env bash
# A sweep on a Ray cluster inside a Slurm allocation. THIS FILE HAS NEVER BEEN RUN.
#   sbatch scripts/slurm_job.sh experiment=safety_ablation out=/shared/results/safety_ablation
# Activate the environment first. A requeued job computes only what is missing.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=12:00:00
#SBATCH --requeue
set -euo pipefail

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
# A node's own name often stands for 127.0.1.1 on that node, so the second node looks up the head's address.
head=$(scontrol show node "${nodes[0]}" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
head=$(srun --nodes=1 --ntasks=1 --nodelist="${nodes[-1]}" getent ahostsv4 "$head" | awk 'NR == 1 {print $1}')
address="$head:6379"
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN RAY_USAGE_STATS_ENABLED=0

srun --nodes=1 --ntasks=1 --nodelist="${nodes[0]}" \
    ray start --head --node-ip-address="$head" --port=6379 --include-dashboard=false --block &
for _ in {1..60}; do
    ray status --address="$address" >/dev/null 2>&1 && break
    sleep 2
done
for node in "${nodes[@]:1}"; do
    srun --nodes=1 --ntasks=1 --nodelist="$node" ray start --address="$address" --block &
done

# A node that does not join would idle without a word.
python - "$address" "${#nodes[@]}" <<'PYTHON'
import sys, time, ray

ray.init(sys.argv[1], logging_level="ERROR")
deadline = time.monotonic() + 300
while (joined := sum(node["Alive"] for node in ray.nodes())) < int(sys.argv[2]):
    if time.monotonic() > deadline:
        sys.exit(f"error: only {joined} of {sys.argv[2]} nodes have joined Ray at {sys.argv[1]}.")
    time.sleep(2)
PYTHON

RAY_ADDRESS="$address" sweeps run "$@"
