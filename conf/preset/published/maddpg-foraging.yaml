# @package _global_
# The settings of Tilbury et al. 2023 (uoe-agents/revisiting-maddpg, 7d6be21). Their temperature
# for algo.estimator=gst is algo.estimator_temperature=0.7.
choose: {algo: maddpg, task: gymnasium/Foraging-8x8-2p-2f-coop-v3}
frames: 7500000
num_envs: 32
task:
  max_steps: 25
algo:
  steps: 25
  updates: 32  # One for each episode of full length.
  batch_size: 512
  buffer_size: 2000000
  warm_up: 10000
  n_step: 1
  critic_head_start: 0
  gamma: 0.95
  tau: 0.01
  lr: 0.0003
  critic_lr: 0.0003
  final_lr: 1.0
  max_grad_norm: 1.0
  critic_input: joined
  teammates: replayed
  logit_regulariser: 0.001
  reward_scaling: standardise
model:
  share_params: false
  critic_share_params: false
  normalise_observations: false
