# @package _global_
# MAgent2: 495 agents compete for food.
num_envs: 1  # Each frame is large.
task:
  kwargs: {}
