# SparseAdam for nn.Embedding(sparse=True) and AdamW for the rest.
name: SparseAdam
lr: 1e-3
betas: [0.9, 0.999]
