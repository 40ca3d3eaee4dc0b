rows:
  _target_: src.data.digits.load
  noise: 0.0
held_out: 0.2
batch_size: 64
