# @package _global_
# Food is rarely found by chance, so long returns spread each find.
frames: 400000
num_envs: 32
algo:
  steps: 50
  updates: 25
  batch_size: 512
  n_step: 5
  tau: 0.01
  gamma: 0.95
  lr: 0.0005
  final_lr: 0.3
  warm_up: 50000
  buffer_size: 400000
  critic_output: team
model:
  agent_ids: true
  normalise_observations: true
