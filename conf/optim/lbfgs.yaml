# @package _global_
optim:
  name: LBFGS
  lr: 1.0
  max_iter: 4
  history_size: 10
  line_search_fn: strong_wolfe
train:
  clip_norm: null   # the line search needs the true gradient
