# @package _global_
# A long context, of which each head learns how much it needs. Compare task.adaptive_span=false.
task:
  context: 1024
  adaptive_span: true
train:
  steps: 600
  batch_size: 2
eval:
  every: 200
