# @package _global_
task:
  name: char_lm
  train: null          # a text file, folder or glob; null takes Python's reference manual
  val: null
  val_fraction: null   # without val, the end of the text validates: 0.1 unless set
  context: 64          # characters per row
  layers: 3
  heads: 4
  width: 96
  dropout: 0.0
train:
  steps: 1000
  batch_size: 16
