# @package _global_
# Each agent learns its own values from its own reward (Tan 1993).
defaults: [qmix, _self_]
algo:
  mixer: none
