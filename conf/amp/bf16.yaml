# Mixed precision: the weights stay in fp32.
name: bf16
