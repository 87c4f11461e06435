# @package _global_
algo:
  gamma: 0.9
  n_step: 3
