#!/usr/bin/env bash
# Spreads a sweep over a cluster, one cell to a task. From the repository's root:
#
#   cells=$(moe-jax sweep --config=experiments/gpu_grid.py --list | wc -l)
#   sbatch --array=0-$((cells - 1)) scripts/sweep.slurm --workdir=runs/grid --config=experiments/gpu_grid.py
#
# Submit it again to resume the cells that ran out of time.
#SBATCH --gpus=1
#SBATCH --cpus-per-task=8
#SBATCH --time=4:00:00
#SBATCH --signal=B:TERM@120
set -euo pipefail
exec moe-jax sweep --cell="$SLURM_ARRAY_TASK_ID" "$@"
