# @package _global_
# Frames are dear in MuJoCo, so batches are small and are used many times.
frames: 1500000
num_envs: 32
algo:
  steps: 128
  chunk_length: 8  # for model=gru; it must divide the steps
  epochs: 10
  gamma: 0.98
  gae_lambda: 0.92
  lr: 0.0005
  critic_lr: 0.001
  final_lr: 0.3
  log_std: -1.0
  entropy: 0.0
model:
  hidden: [128, 128]
