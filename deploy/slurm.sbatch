#!/bin/sh
# One run in as many shards as the job has tasks, merged at its end.
#
#   sbatch --ntasks=4 slurm.sbatch chat --engine gpu-box:8000
#
#SBATCH --job-name=abreast
set -eu

out=traces/slurm-$SLURM_JOB_ID
start=$(($(date +%s) + ${LEAD_SECONDS:-30}))

# One shard's failure leaves the others' results standing, and the report names what is missing.
srun --kill-on-bad-exit=0 abreast run "$@" --start "$start" --out "$out" > /dev/null || true
abreast report "$out"/shard-* --out "$out/merged"
