# Lowers the rate when eval.monitor stops improving.
name: ReduceLROnPlateau
factor: 0.5
patience: 1   # evaluations without gain that are tolerated
