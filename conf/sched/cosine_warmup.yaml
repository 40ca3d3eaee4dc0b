name: CosineWarmup
warmup_proportion: 0.1
