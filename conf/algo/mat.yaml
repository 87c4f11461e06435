# @package _global_
# A transformer over agents, who choose their actions in turn (Wen et al. 2022).
algo:
  recipe: mat
  steps: 50
  lr: 0.001
  adam_eps: 1.0e-5
  value_clip: 0.2
  huber: 10.0
model:
  hidden: []  # `model` is the transformer's input layer.
