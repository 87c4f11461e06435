# @package _global_
# Frames are dear in mpe2, so a batch is one episode of each env. Ids help to share out landmarks.
frames: 700000
num_envs: 128
actions: discrete
algo:
  steps: 25
  chunk_length: 5  # for model=gru; it must divide the steps
  epochs: 4
  minibatches: 4
  gamma: 0.9
  gae_lambda: 0.8
  lr: 0.003
  critic_lr: 0.003
  final_lr: 0.3
  entropy: 0.01
model:
  agent_ids: true
  normalise_observations: true
