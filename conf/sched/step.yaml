name: StepLR
step_size: null   # a third of the run
gamma: 0.1
