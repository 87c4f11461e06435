# @package _global_
defaults: [/preset/bench/maddpg-navigation, _self_]
choose: {algo: masac}
