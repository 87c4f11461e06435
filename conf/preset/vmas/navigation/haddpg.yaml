# @package _global_
defaults: [/preset/vmas/navigation/_deterministic]
