# @package _global_
# Tuned with model=gru.
frames: 5000000
algo:
  gamma: 0.98
  updates: 16
  buffer_size: 200000
  epsilon_end: 0.02
  epsilon_frames: 400000
