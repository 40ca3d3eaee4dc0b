# Shards weights, gradients and optimizer state over the processes.
name: fsdp
nproc: null       # local processes to start; not needed under torchrun or srun
per_block: true   # gather one repeated block at a time; false gathers the whole model for each pass
timeout: auto     # end a run that makes no progress for so long; auto: 30m, but one process only warns
replicas: 1       # copies of the sharded model (HSDP); usually the number of nodes
