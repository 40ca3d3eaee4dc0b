_target_: src.models.mlp.MLP
first: 32
second: null
