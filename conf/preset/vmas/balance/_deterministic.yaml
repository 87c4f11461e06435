# @package _global_
defaults: [/preset/vmas/balance/_off_policy, _self_]
algo:
  teammates: current
  action_regulariser: 0.05  # Keeps actions off their bounds, where the gradient vanishes.
