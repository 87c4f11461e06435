# @package _global_
frames: 3000000
algo:
  steps: 32
  minibatches: 4
  gamma: 0.98
  lr: 0.002
  entropy: 0.01
  value_clip: null
  width: 32
model:
  agent_ids: true
