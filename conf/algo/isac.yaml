# @package _global_
# Soft actor-critic with critics of the agent's own observation and action.
defaults: [maddpg, _self_]
algo:
  actor: soft
  twins: 2
  critic_input: local
