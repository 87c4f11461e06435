# @package _global_
# A free joint value, to which the sum of the agents' values is tied (Son et al. 2019).
defaults: [vdn, _self_]
algo:
  objective: qtran
