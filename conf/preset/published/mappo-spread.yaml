# @package _global_
# Our own settings for continuous actions, to compare with published returns. Separate actors share
# out the landmarks, which one actor with ids does not learn to do.
choose: {algo: mappo, task: pettingzoo/simple_spread}
actions: continuous
frames: 1500000
num_envs: 128
algo:
  steps: 25
  chunk_length: 5  # for model=gru; it must divide the steps
  epochs: 8
  minibatches: 4
  gamma: 0.9
  gae_lambda: 0.8
  lr: 0.001
  final_lr: 0.1
  entropy: 0.0
  critic_output: team
model:
  share_params: false
  agent_ids: true
