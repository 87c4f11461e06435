# @package _global_
frames: 1500000
algo:
  gamma: 0.9
  final_lr: 0.3
  updates: 64
  buffer_size: 300000
  epsilon_end: 0.2  # With less, some teams never find that the second food pays too.
  epsilon_frames: 200000
model:
  hidden: [128, 128]
  normalise_observations: false
