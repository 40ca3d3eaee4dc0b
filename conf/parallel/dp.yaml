# DataParallel: one process over all visible GPUs.
name: dp
