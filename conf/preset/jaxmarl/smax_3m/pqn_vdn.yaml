# @package _global_
frames: 5000000
algo:
  gamma: 0.98
  td_lambda: 0.8
  epsilon_end: 0.02
  epsilon_frames: 400000
