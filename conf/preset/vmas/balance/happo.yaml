# @package _global_
defaults: [/preset/vmas/balance/_on_policy]
