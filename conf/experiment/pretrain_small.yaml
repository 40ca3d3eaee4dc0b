# @package _global_
# A Llama of 5 million parameters, from scratch, on novels and school mathematics. Give the files:
# task.mix.books.train=... (documents in `text`) task.mix.maths.train=... (`question`, `answer`)
defaults:
  - override /task: causal_lm
  - override /optim: adamw
  - override /sched: wsd

task:
  model: HuggingFaceTB/SmolLM2-135M-Instruct   # only its config and its tokenizer are used
  from_scratch: true
  config:
    hidden_size: 96
    intermediate_size: 256
    num_hidden_layers: 4
    num_attention_heads: 3
    num_key_value_heads: 3
  max_length: 256
  mix:
    books:
      train: ???
      weight: 70          # shares of rows, not of tokens
      val_fraction: 0.005
    maths:
      train: ???
      weight: 30
      val_fraction: 0.01
      prompt: question
      response: answer
train:
  steps: 600
  batch_size: 10
optim:
  lr: 3e-3
  betas: [0.9, 0.95]
  weight_decay: 0.1
eval:
  every: 50
checkpoint:
  every: 50
