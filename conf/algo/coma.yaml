# @package _global_
# A2C with a counterfactual baseline (Foerster et al. 2018).
defaults: [maa2c, _self_]
algo:
  lr: 0.003
  critic: counterfactual
  critic_output: team
  aggregation: each
  gae_lambda: 0.8
  critic_epochs: 4
  entropy: 0.01
