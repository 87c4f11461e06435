# @package _global_
# MAgent2: 25 predators tag 50 prey.
num_envs: 8  # Each frame is large.
task:
  teams: [[predator], [prey]]
