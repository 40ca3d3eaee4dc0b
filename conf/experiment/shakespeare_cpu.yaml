# @package _global_
# nanoGPT's recipe for the CPU. Give the text: task.train=input.txt
defaults:
  - override /optim: adamw
  - override /sched: custom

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
  lr: 1e-3
  betas: [0.9, 0.99]
  weight_decay: 0.1
sched:
  name: get_cosine_with_min_lr_schedule_with_warmup
  num_warmup_steps: 100
  min_lr_rate: 0.1
eval:
  every: 250
