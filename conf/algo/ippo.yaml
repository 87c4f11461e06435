# @package _global_
# PPO with a critic of the agent's own observation (de Witt et al. 2020).
defaults: [mappo, _self_]
algo:
  critic_input: local
