# @package _global_
defaults: [/preset/bench/_common, _self_]
num_envs: 32
algo:
  warm_up: 0
  tau: 0.005
  n_step: 1
  reward_scaling: none
