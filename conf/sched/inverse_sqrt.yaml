name: get_inverse_sqrt_schedule
warmup_proportion: 0.1
