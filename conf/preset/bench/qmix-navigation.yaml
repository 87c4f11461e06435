# @package _global_
defaults: [/preset/bench/_replay, _self_]
choose: {algo: qmix, task: vmas/navigation}
algo:
  updates: 100
  batch_size: 256
  mixer_width: 32
  hypernetwork: null
  double: false
