# @package _global_
# Local critics, mixed into the team's, and one joint gradient (Peng et al. 2021).
defaults: [maddpg, _self_]
algo:
  critic: mixed
  critic_output: team
  teammates: current
  action_regulariser: 0.001
