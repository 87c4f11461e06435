# @package _global_
# MASAC with agents that take turns, and the team's entropy (Liu et al. 2024).
defaults: [masac, _self_]
algo:
  order: random
  critic_output: team
  joint_entropy: true
model:
  share_params: false
  agent_ids: false
