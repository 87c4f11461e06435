# @package _global_
# One plain policy-gradient step on each batch, with a central critic (Papoudakis et al. 2021).
defaults: [mappo, _self_]
algo:
  steps: 10
  clip: null
  epochs: 1
  minibatches: 1
  lr: 0.001  # No clip holds the policy back when a batch shows only a part of the task.
  critic_lr: 0.003
