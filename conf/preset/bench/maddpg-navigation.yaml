# @package _global_
defaults: [/preset/bench/_replay, _self_]
choose: {algo: maddpg, task: vmas/navigation}
algo:
  updates: 100
  batch_size: 256
  critic_lr: 5e-5
  critic_output: team
  teammates: current
  critic_head_start: 0
  saturation_penalty: 0.0
