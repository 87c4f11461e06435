# @package _global_
# DDPG with a central critic (Lowe et al. 2017).
algo:
  recipe: off_policy
