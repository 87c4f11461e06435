# @package _global_
# Catches are rare, and the opponent keeps changing: long returns, from recent data.
algo:
  gamma: 0.9
  n_step: 5
  buffer_size: 200000
  noise: 0.6
  critic_output: team
  action_regulariser: 0.05  # Keeps actions off their bounds, where the gradient vanishes.
