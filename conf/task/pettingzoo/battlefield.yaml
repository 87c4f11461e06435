# @package _global_
# MAgent2: 12 against 12 among walls.
num_envs: 16  # Each frame is large.
task:
  teams: [[red], [blue]]
