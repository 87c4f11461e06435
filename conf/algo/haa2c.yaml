# @package _global_
# HAPPO without the clip, so with fewer steps on each batch (Zhong et al. 2024).
defaults: [happo, _self_]
algo:
  clip: null
  epochs: 2
  critic_epochs: 4
  minibatches: 4
