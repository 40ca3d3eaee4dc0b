# Rises to optim.lr and falls again.
name: OneCycleLR
pct_start: 0.3
cycle_momentum: false   # true replaces the optimizer's momentum with a cycle of its own
