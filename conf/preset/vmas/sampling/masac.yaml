# @package _global_
frames: 2500000
algo:
  n_step: 1  # A sample is paid at once.
  gamma: 0.9
model:
  hidden: [128, 128]
  agent_ids: true
