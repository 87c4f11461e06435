# @package _global_
# All envs share one goal, so a batch needs several episodes in a row to see them all.
num_envs: 32
algo:
  steps: 400
  gamma: 0.9
