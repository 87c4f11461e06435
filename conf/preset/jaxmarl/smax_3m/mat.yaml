# @package _global_
frames: 4000000
algo:
  steps: 32
  epochs: 3
  minibatches: 4
  gamma: 0.98
  lr: 0.002
  width: 32
