# Splits each step by row length where the task gives lengths, to compute the least padding.
name: auto
max_tokens: null   # cap on padded tokens per micro-batch
pass_cost: null    # the fixed cost of one more micro-batch, in tokens; null takes the device's
