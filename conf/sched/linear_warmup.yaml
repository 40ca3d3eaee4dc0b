name: LinearWarmup
warmup_proportion: 0.1
