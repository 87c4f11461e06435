# @package _global_
# QMIX that cares most for the values that it underestimates (Rashid et al. 2020).
defaults: [qmix, _self_]
algo:
  objective: optimistic
