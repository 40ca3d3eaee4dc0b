defaults:
  - digits
  - _self_

rows:
  noise: 0.2
