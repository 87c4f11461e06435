# @package _global_
# MATD3 with agents that take turns (Zhong et al. 2024).
defaults: [matd3, _self_]
algo:
  order: random
  teammates: current
  critic_output: team
model:
  share_params: false
