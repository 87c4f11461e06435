# @package _global_
# The throughput workloads of docs/performance.md. They are sized for timing, not tuned to learn.
eval:
  enabled: false
model:
  activation: tanh
  agent_ids: false
  normalise_observations: false
algo:
  gamma: 0.99
  lr: 5e-5
  final_lr: 1.0
  adam_eps: 1e-6
  max_grad_norm: 5.0
  steps: 100
