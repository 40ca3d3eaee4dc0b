# From examples/project, either of these trains:
#   trainer --config-path configs --config-name train
#   python -m src.train
defaults:
  - task: supervised   # This and the next are the trainer's own groups.
  - optim: adamw
  - _self_
  - data: digits
  - model: small
  - callbacks: default
  - logger: tensorboard
  - paths: default
  - hydra: default
  - experiment: null
  - hparams_search: null
  - optional local: default   # One machine's own settings, kept out of version control.
  - debug: null

task_name: digits
tags: [dev]
imports: [src.utils.resolvers]

task:
  model: ${model}
  train: ${data.rows}
  val_fraction: ${data.held_out}
optim:
  lr: ${oc.env:LR,1e-2}
train:
  epochs: 5
  batch_size: ${data.batch_size}
eval:
  monitor: val/accuracy

hydra:
  searchpath: [pkg://trainer.conf]   # With this, src/train.py finds the trainer's groups too.
