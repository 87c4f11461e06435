# @package _global_
# Food is rarely found by chance, so batches are small and each find is learned from at once.
frames: 2500000
num_envs: 128
algo:
  steps: 25
  chunk_length: 5  # for model=gru; it must divide the steps
  epochs: 4
  minibatches: 4
  gamma: 0.93
  final_lr: 0.1
  entropy: 0.01
  critic_output: team
model:
  hidden: [128, 128]
  agent_ids: true
  normalise_observations: true
