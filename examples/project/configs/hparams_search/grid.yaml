# @package _global_
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: small,big
      optim.lr: 3e-3,1e-2
