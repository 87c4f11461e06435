# @package _global_
# MADDPG with twin critics, delay and smoothing (Ackermann et al. 2019).
defaults: [maddpg, _self_]
algo:
  twins: 2
  policy_delay: 2
  smoothing: 0.2
