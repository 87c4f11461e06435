# @package _global_
defaults: [/preset/bench/qmix-navigation, _self_]
choose: {model: gru}
model:
  encoder: []
  memory: 64
  hidden: [64]
algo:
  updates: 8
  batch_sequences: 32
  sequence_length: null
