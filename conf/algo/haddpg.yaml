# @package _global_
# MADDPG with agents that take turns (Zhong et al. 2024).
defaults: [maddpg, _self_]
algo:
  order: random
  teammates: current
  critic_output: team
model:
  share_params: false
