# @package _global_
defaults: [/preset/vmas/simple_spread/_actor_critic, _self_]
algo:
  gamma: 0.85
  updates: 64
  teammates: current
  noise: 0.6
  action_regulariser: 0.1  # Keeps actions off their bounds, where the gradient vanishes.
