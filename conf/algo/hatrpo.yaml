# @package _global_
# Agents take trust-region steps in turn (Kuba et al. 2022).
defaults: [happo, _self_]
algo:
  max_kl: 0.01
  clip: null
  entropy: 0
