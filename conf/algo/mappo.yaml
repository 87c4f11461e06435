# @package _global_
# PPO with a central critic (Yu et al. 2022).
algo:
  recipe: on_policy
