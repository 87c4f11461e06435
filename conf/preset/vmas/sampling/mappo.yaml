# @package _global_
frames: 3000000
