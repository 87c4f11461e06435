# @package _global_
# Progress is paid at once, so a short horizon loses nothing and is less noisy.
algo:
  gamma: 0.9
model:
  agent_ids: false  # Each agent has a goal of its own.
