# @package _global_
# Soft actor-critic with central critics.
defaults: [maddpg, _self_]
algo:
  actor: soft
  twins: 2
  teammates: current
model:
  agent_ids: true  # Agents that share weights and see alike could not take different roles.
