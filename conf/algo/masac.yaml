# @package _global_
# Soft actor-critic with central critics.
defaults: [maddpg, _self_]
algo:
  actor: soft
  twins: 2
  teammates: current
