# @package _global_
defaults: [/preset/vmas/simple_spread/_off_policy]
