_target_: src.models.mlp.MLP
first: 128
second: ${half:${.first}}
