#!/usr/bin/env bash
# A sweep with a job for each run: sbatch --array=0-2 launch/slurm_array.sh seed=1,2,3
# Submit it from the checkout, or name the other script with SCRIPT. OUTPUT names the sweep's folder.
#SBATCH --job-name=dustsep
#SBATCH --time=12:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
export OUTPUT=${OUTPUT:-outputs/sweep-$SLURM_ARRAY_JOB_ID}
exec "${SCRIPT:-launch/slurm.sh}" --multirun --only "$SLURM_ARRAY_TASK_ID" "$@"
