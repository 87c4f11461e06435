# @package _global_
# Frames are dear in mpe2, so batches are small and each is used for longer.
frames: 250000
num_envs: 32
algo:
  steps: 50
  epochs: 8
  minibatches: 2
  gamma: 0.9
  lr: 0.002
model:
  normalise_observations: true
