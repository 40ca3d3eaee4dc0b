# Swings between a tenth of optim.lr and optim.lr.
name: CyclicLR
step_size_up: null      # an eighth of the run
cycle_momentum: false   # true replaces the optimizer's momentum with a cycle of its own
