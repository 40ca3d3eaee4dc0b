run:
  dir: ${paths.log_dir}/${task_name}/runs/${now:%Y-%m-%d_%H-%M-%S}
sweep:
  dir: ${paths.log_dir}/${task_name}/sweeps/${now:%Y-%m-%d_%H-%M-%S}
  subdir: ${hydra.job.num}
