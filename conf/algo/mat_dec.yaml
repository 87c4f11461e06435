# @package _global_
# MAT's encoder as the critic of actors that read their own observations (Wen et al. 2022).
defaults: [mat, _self_]
algo:
  decoder: false
  log_std: -1.0
model:
  hidden: [64, 64]
  activation: gelu
  layer_norm: after
  critic_hidden: []  # The input layer of the critic's transformer.
  critic_memory: 0
