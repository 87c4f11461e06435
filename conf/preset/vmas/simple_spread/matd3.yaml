# @package _global_
defaults: [/preset/vmas/simple_spread/_deterministic]
