# @package _global_
algo:
  n_step: 1  # A sample is paid at once.
