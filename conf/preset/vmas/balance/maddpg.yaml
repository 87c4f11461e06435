# @package _global_
defaults: [/preset/vmas/balance/_deterministic]
