# @package _global_
model:
  agent_ids: true
algo:
  gamma: 0.9
  n_step: 3
  reward_scaling: standardise  # Episodes never end early, so centring changes no policy.
