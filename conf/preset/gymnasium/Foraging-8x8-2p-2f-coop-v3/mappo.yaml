# @package _global_
# Food is rarely found by chance, so batches are small and each find is learned from at once.
frames: 5000000
num_envs: 128
algo:
  steps: 25
  chunk_length: 5  # for model=gru; it must divide the steps
  epochs: 4
  minibatches: 2
  gamma: 0.95
  lr: 0.003
  critic_lr: 0.003
  final_lr: 0.3
  entropy: 0.01
  critic_output: team
model:
  agent_ids: true
  normalise_observations: true
