#!/usr/bin/env bash
# A sweep on a Ray cluster inside a Slurm allocation.
#   sbatch scripts/slurm_job.sh experiment=safety_ablation out=/shared/results/safety_ablation
# Activate the environment first. A requeued job computes only what is missing.
# This has run, through preemptions, on Slurm 22.05 with two nodes on one machine. It has never run on a real cluster,
# with a real GPU, or under Slurm's cgroups.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -Eeuo pipefail

# Where a preemption has a grace time, Slurm ends Ray's nodes first, and does not requeue a job that then fails.
await_requeue() {
    if [[ $(scontrol show job "$SLURM_JOB_ID") =~ PreemptTime=[0-9] ]]; then
        echo "The job is being preempted, and waits for Slurm to end it." >&2
        sleep infinity
    fi
}
trap await_requeue ERR
# With a trap, this shell ends only after the sweep. Slurm may lose track of a process whose parent has gone.
trap 'exit 143' TERM

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
# A node's own name often stands for 127.0.1.1 on that node, so the second node looks up the head's address.
head=$(scontrol show node "${nodes[0]}" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
head=$(srun --nodes=1 --ntasks=1 --nodelist="${nodes[-1]}" getent ahostsv4 "$head" | awk 'NR == 1 {print $1}')
address="$head:6379"
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN RAY_USAGE_STATS_ENABLED=0
export RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=0  # or Ray holds the nodes for 30 s after Slurm has told it to end

start_node() {
    srun --nodes=1 --ntasks=1 --nodelist="$1" python -P -m sweeps.runner.ray_node --block "${@:2}" &
}

# A node that does not join would idle without a word.
await_nodes() {
    python - "$address" "$1" <<'PYTHON'
import contextlib, sys, time, ray

address, wanted = sys.argv[1], int(sys.argv[2])
deadline = time.monotonic() + 300
joined = 0
while joined < wanted:
    if time.monotonic() > deadline:
        sys.exit(f"error: only {joined} of {wanted} nodes have joined Ray at {address}.")
    time.sleep(2)
    with contextlib.suppress(ConnectionError):  # the head is not up yet
        ray.init(address, logging_level="ERROR", ignore_reinit_error=True)
        joined = sum(node["Alive"] for node in ray.nodes())
PYTHON
}

start_node "${nodes[0]}" --head --node-ip-address="$head" --port=6379 --include-dashboard=false
await_nodes 1
for node in "${nodes[@]:1}"; do
    start_node "$node" --address="$address"
done
await_nodes "${#nodes[@]}"

RAY_ADDRESS="$address" sweeps run "$@"
