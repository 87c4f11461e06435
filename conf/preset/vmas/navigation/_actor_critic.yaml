# @package _global_
# Progress is paid at once, and a shorter horizon sharpens the gradient in the action.
algo:
  gamma: 0.8
  n_step: 1
model:
  agent_ids: false  # Each agent has a goal of its own.
