# @package _global_
# QMIX that cares most for the joint actions that may be the best (Rashid et al. 2020).
defaults: [qmix, _self_]
algo:
  objective: central
