# @package _global_
# The dead still share in a win, so the critic predicts the team's return.
frames: 4000000
algo:
  steps: 30
  minibatches: 4
  gamma: 0.98
  entropy: 0.005
  critic_output: team
model:
  agent_ids: true
