# @package _global_
defaults: [/preset/vmas/simple_spread/_off_policy, _self_]
algo:
  lr: 0.002
  epsilon_frames: 1000000
