# @package _global_
frames: 2000000
algo:
  n_step: 1  # A sample is paid at once.
