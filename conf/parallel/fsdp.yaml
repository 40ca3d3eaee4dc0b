# Shards weights, gradients and optimizer state over the processes.
name: fsdp
nproc: null   # local processes to start; not needed under torchrun or srun
