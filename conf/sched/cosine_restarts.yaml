name: CosineWarmupWithRestarts
warmup_proportion: 0.1
num_cycles: 2
