# @package _global_
defaults: [/preset/bench/mappo-navigation, _self_]
choose: {task: vmas/balance}
