# @package _global_
frames: 2000000
