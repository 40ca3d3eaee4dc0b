# @package _global_
# The model and the steps of shakespeare_cpu, with Muon and a longer time at the peak rate.
defaults:
  - override /optim: muon
  - override /sched: wsd

task:
  train: ???
  context: 64
  layers: 4
  heads: 4
  width: 128
  positions: learned
train:
  steps: 2000
  batch_size: 12
optim:
  lr: 6e-3
  weight_decay: 0.1
  rest:
    betas: [0.9, 0.99]
sched:
  num_warmup_steps: 50
  num_decay_steps: 1200
  decay_type: linear
eval:
  every: 250
