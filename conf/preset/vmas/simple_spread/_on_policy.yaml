# @package _global_
frames: 3000000
model:
  share_params: false  # Separate actors learn sooner to go separate ways.
