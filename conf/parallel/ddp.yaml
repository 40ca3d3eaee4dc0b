name: ddp
nproc: null          # local processes to start; not needed under torchrun or srun
find_unused: false   # allow parameters that a step does not use
timeout: auto        # end a run that makes no progress for so long; auto: 30m, but one process only warns
