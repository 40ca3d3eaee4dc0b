# Mixed precision with loss scaling: the weights stay in fp32.
name: fp16
init_scale: 65536
growth_interval: 2000
