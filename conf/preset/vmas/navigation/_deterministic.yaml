# @package _global_
defaults: [/preset/vmas/navigation/_actor_critic, _self_]
algo:
  action_regulariser: 0.01  # Keeps actions off their bounds, where the gradient vanishes.
