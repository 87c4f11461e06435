# @package _global_
# DDPG with a critic of the agent's own observation and action.
defaults: [maddpg, _self_]
algo:
  critic_input: local
