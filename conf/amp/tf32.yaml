# fp32, with the matrix products of a CUDA GPU in TF32.
name: tf32
