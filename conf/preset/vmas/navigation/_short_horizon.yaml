# @package _global_
# Progress is paid at once, so a short horizon loses nothing and is less noisy.
algo:
  gamma: 0.9
