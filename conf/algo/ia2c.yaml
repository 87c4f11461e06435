# @package _global_
# A2C with a critic of the agent's own observation (Papoudakis et al. 2021).
defaults: [maa2c, _self_]
algo:
  critic_input: local
