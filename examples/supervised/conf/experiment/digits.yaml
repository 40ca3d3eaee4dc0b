# @package _global_
defaults:
  - override /task: supervised

task:
  model:
    _target_: digits.Classifier
    width: 128
  train:
    _target_: digits.digits
optim:
  lr: 1e-2
train:
  epochs: 10
eval:
  monitor: val/accuracy
