# @package _global_
# Frames are dear in MuJoCo, so there is an update for every six of them.
frames: 600000
num_envs: 16
algo:
  updates: 64
  gamma: 0.98
  noise: 0.15
  critic_lr: 0.001
  tau: 0.01
  final_lr: 0.5
model:
  hidden: [128, 128]
