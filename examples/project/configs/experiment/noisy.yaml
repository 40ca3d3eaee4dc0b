# @package _global_
defaults:
  - override /data: noisy_digits
  - override /model: big

tags: [noisy]
notes: ${hydra:runtime.choices.model} model, trained with ${hydra:runtime.choices.optim}
train:
  epochs: 10
