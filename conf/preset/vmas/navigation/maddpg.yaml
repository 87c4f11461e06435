# @package _global_
defaults: [/preset/vmas/navigation/_actor_critic, _self_]
algo:
  n_step: 3
  action_regulariser: 0.01
  logit_regulariser: 0.01  # Keeps a discrete actor exploring.
