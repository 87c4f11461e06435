# @package _global_
# Two paddles keep a ball in play; one team. Each sees a 280 x 480 x 3 image.
num_envs: 2  # Each frame is large.
task:
  state: false  # It is a picture of the screen.
