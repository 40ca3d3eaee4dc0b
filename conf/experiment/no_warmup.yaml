# @package _global_
# A constant rate from the first step, without clipping: how much does the choice of rate matter?
defaults:
  - override /sched: constant

train:
  steps: 400
  clip_norm: null
eval:
  every: 100
