#!/usr/bin/env bash
# usage: sbatch infra/panurge.sbatch JOB [KEY=VALUE...]
# Runs one job on the nodes of an allocation. Submit it from a checkout that they all see, after scripts/setup.
# Ten minutes before the time limit, the trials checkpoint and stop; submitting it again resumes them.
#SBATCH --job-name=panurge
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=16
#SBATCH --time=20:00:00
#SBATCH --signal=B:TERM@600
set -euo pipefail
checkout=${PANURGE_CHECKOUT:-$SLURM_SUBMIT_DIR}
interface=${PANURGE_INTERFACE:?set it to the interface that joins the nodes, such as ib0}
export PATH=$checkout/.venv/bin:$PATH RAY_AUTH_MODE=token
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN
# Ray's default, /tmp/ray, is shared with the other jobs and users of a node. Socket paths under it must stay short.
export RAY_TMPDIR=${RAY_TMPDIR:-/tmp}/panurge-$UID-$SLURM_JOB_ID

# This script runs on the first node. Other jobs may share the nodes, so no port is Ray's default.
mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
address=$(ip -o -4 address show dev "$interface" | awk '{ sub("/.*", "", $4); print $4; exit }')
export RAY_ADDRESS=$address:$((20000 + SLURM_JOB_ID % 10000))
options=(--num-cpus "$SLURM_CPUS_PER_TASK" --min-worker-port 0 --max-worker-port 0 --dashboard-agent-listen-port 0)
run_on_host() { srun --nodes=1 --ntasks=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" --no-kill --nodelist="$1" "${@:2}" & }

run_on_host "${hosts[0]}" "$checkout/infra/start-node" head "$interface" \
  --port "${RAY_ADDRESS##*:}" --include-dashboard false "${options[@]}"
for host in "${hosts[@]:1}"; do
  run_on_host "$host" "$checkout/infra/start-node" worker "$interface" "$RAY_ADDRESS" "${options[@]}"
done
timeout 600 python -c '
import ray, sys, time
ray.init(log_to_driver=False)
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[1]):
    time.sleep(2)' "${#hosts[@]}"

# Slurm ends the nodes' steps when this script ends, and sends its warning to this process alone.
exec panurge run "$@"
