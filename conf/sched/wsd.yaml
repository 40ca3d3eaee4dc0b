# Warm-up, stable, decay.
name: get_wsd_schedule
warmup_proportion: 0.1
num_decay_steps: null   # the last fifth of the run
