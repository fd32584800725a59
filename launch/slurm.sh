#!/usr/bin/env bash
# One run that outlives its wall time: sbatch -n 64 launch/slurm.sh grid=dense dataset=mine
# OUTPUT names the run folder, and LAUNCHER the command that starts the ranks, such as srun.
#SBATCH --job-name=dustsep
#SBATCH --time=12:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

# One task of an array has the array's own number, so that number alone would requeue them all.
job=$SLURM_JOB_ID
if [ -n "${SLURM_ARRAY_TASK_ID:-}" ]; then job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID; fi

# A requeued job keeps its number, and so its folder.
${LAUNCHER:-mpiexec} dustsep "$@" "output=${OUTPUT:-outputs/job-$SLURM_JOB_ID}" &
ranks=$!
trap 'is_out_of_time=1; kill -USR1 "$ranks"' USR1
wait "$ranks"
status=$?
if [ -n "${is_out_of_time:-}" ]; then
  wait "$ranks" || exec scontrol requeue "$job"
  status=0
fi
exit "$status"
