# @package _global_
# Frames are dear in mpe2, so each batch gets many updates. Ids help to share out landmarks.
frames: 1000000
algo:
  updates: 128
  buffer_size: 200000
  gamma: 0.9
  noise: 0.4
  teammates: current
  critic_output: team
model:
  agent_ids: true
  critic_hidden: [128, 128]
