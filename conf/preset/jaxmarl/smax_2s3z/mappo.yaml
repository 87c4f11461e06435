# @package _global_
defaults: [/preset/jaxmarl/smax_3m/mappo, _self_]
frames: 1000000
