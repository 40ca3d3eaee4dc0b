name: ConstantWarmup
warmup_proportion: 0.1
