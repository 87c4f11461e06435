# @package _global_
defaults: [/preset/vmas/simple_spread/_off_policy, _self_]
algo:
  critic_output: team  # The reward is common, and one value is cheaper.
