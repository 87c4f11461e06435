# @package _global_
frames: 2000000
model:
  agent_ids: true
algo:
  gamma: 0.9
  n_step: 5
  buffer_size: 100000  # Long returns need recent data.
