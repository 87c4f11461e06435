# @package _global_
# An episode is one step, so short rollouts lose nothing, and give more updates.
frames: 200000
algo:
  steps: 10
