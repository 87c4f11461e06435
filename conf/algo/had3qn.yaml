# @package _global_
# Duelling Q-networks, fitted in turn to a critic of joint actions (Zhong et al. 2024).
defaults: [haddpg, _self_]
algo:
  actor: regression
  critic: table
  epsilon_start: 1.0
  epsilon_end: 0.05
