# @package _global_
defaults:
  - override /logger: none

task_name: debug
callbacks: null
train:
  epochs: 0.1
