# @package _global_
defaults: [/preset/bench/_common, _self_]
choose: {algo: mappo, task: vmas/navigation}
num_envs: 256
frames: 5120000
algo:
  epochs: 4
  minibatches: 8
  critic_lr: 5e-5
  critic_output: team
