# DataParallel: one process over all visible GPUs.
name: dp
timeout: auto   # end a run that makes no progress for so long; auto: 30m, but one process only warns
