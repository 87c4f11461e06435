# @package _global_
# MAgent2: tigers, which must attack in pairs, hunt deer.
num_envs: 16  # Each frame is large.
task:
  teams: [[tiger], [deer]]
