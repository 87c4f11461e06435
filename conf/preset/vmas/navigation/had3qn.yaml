# @package _global_
defaults: [/preset/vmas/navigation/_short_horizon, _self_]
algo:
  n_step: 1
