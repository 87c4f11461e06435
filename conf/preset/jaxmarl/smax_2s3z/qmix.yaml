# @package _global_
defaults: [/preset/jaxmarl/smax_3m/qmix, _self_]
frames: 1500000
