# @package _global_
# Q-learning through a duplex duelling mixer (Wang et al. 2021).
defaults: [qmix, _self_]
algo:
  mixer: qplex
