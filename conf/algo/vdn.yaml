# @package _global_
# Q-learning on the sum of the agents' values (Sunehag et al. 2018).
defaults: [qmix, _self_]
algo:
  mixer: sum
