# @package _global_
# MAgent2: two armies of melee and ranged units.
num_envs: 2  # Each frame is large.
task:
  teams: [[redmelee, redranged], [bluemelee, blueranged]]
