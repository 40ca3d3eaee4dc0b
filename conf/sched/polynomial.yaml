name: get_polynomial_decay_schedule_with_warmup
warmup_proportion: 0.1
power: 2.0
lr_end: 0.0
