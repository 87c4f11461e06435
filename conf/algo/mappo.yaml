# @package _global_
# PPO with a central critic (Yu et al. 2022).
num_envs: 128
algo:
  recipe: on_policy
