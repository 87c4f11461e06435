# @package _global_
# Progress is paid at once, and a shorter horizon sharpens the gradient in the action.
algo:
  gamma: 0.8
