# @package _global_
# PQN on the sum of the agents' values (Gallici et al. 2025).
defaults: [pqn, _self_]
algo:
  mixer: sum
