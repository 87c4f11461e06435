# @package _global_
# Twenty pistons roll a ball to the left; one team. Each sees a 457 x 120 x 3 image.
num_envs: 1  # Each frame is large.
task:
  state: false  # It is a picture of the screen.
