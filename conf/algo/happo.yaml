# @package _global_
# PPO with agents that take turns (Kuba et al. 2022).
defaults: [mappo, _self_]
algo:
  order: random
  critic_output: team
model:
  share_params: false
