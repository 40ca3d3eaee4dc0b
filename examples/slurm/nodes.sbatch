#!/bin/bash
# One run over 2 nodes with 4 GPUs each, which goes on after a preemption or the time limit:
#
#     sbatch examples/slurm/nodes.sbatch runs/big parallel=fsdp amp=bf16 train.batch_size=256
#
# The first argument is the run's folder, which every node must see. Submit it from an environment
# in which `trainer` is installed.
#SBATCH --job-name=trainer
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
# Five minutes before the limit, every task is told to save. It must be time enough for that.
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

run_dir=${1:?Give the folder of the run as the first argument}
shift

# resume=auto starts the run the first time, and continues it every time after that.
# --kill-on-bad-exit ends the other tasks when one fails, even one that is stuck.
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    trainer run_dir="$run_dir" resume=auto "$@"
status=$?

# SLURM requeues after a preemption by itself, but not after the warning of the time limit.
if [ "$status" -eq $((128 + $(kill -l USR1))) ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
