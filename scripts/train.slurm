#!/usr/bin/env bash
# The reference run on 4 nodes of 8 GPUs. With moe-jax on the PATH, submit it from the repository:
#
#   sbatch scripts/train.slurm --workdir=/shared/runs/reference --config.data.path=/shared/corpus
#
# Submitting it again resumes the run.
#
#SBATCH --job-name=moe-jax
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@600
set -euo pipefail

# Under Slurm, JAX gives each task the one GPU whose number is the task's rank on its node.
# The signal above comes ten minutes before the time limit, and makes the run save and stop.
srun --kill-on-bad-exit moe-jax train --config=experiments/reference.py "$@"
