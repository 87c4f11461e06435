# @package _global_
# Tuned with model=gru.
frames: 3000000
algo:
  gamma: 0.97
  n_step: 1  # Longer targets, from the older policies in the buffer, win less often.
  updates: 24
  buffer_size: 200000
  epsilon_end: 0.02
  epsilon_frames: 400000
