# @package _global_
# MAgent2: 81 against 81 on a grid.
num_envs: 4  # Each frame is large.
task:
  teams: [[red], [blue]]
