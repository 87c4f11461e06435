# @package _global_
defaults: [/preset/vmas/simple_spread/_actor_critic]
