# @package _global_
# examples/conf/algo/attention_ppo.yaml
defaults: [mappo, _self_]
recipe: examples/attention_ppo.py
model:
  network: examples/attention_ppo.py:TeamAttention
options:
  smoothness: 1.0
