# @package _global_
defaults: [/preset/vmas/balance/_off_policy]
