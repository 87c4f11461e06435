# @package _global_
defaults: [/preset/vmas/navigation/_deterministic, _self_]
algo:
  n_step: 3
  logit_regulariser: 0.01  # Keeps a discrete actor exploring.
