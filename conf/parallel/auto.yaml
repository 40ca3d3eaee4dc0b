# DDP under a launcher or with nproc, else one process.
name: auto
nproc: null          # local processes to start; not needed under torchrun or srun
find_unused: false   # allow parameters that a step does not use
