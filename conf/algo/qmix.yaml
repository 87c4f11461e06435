# @package _global_
# Q-learning through a monotone mixer (Rashid et al. 2018).
algo:
  recipe: q_learning
  epsilon_start: 1.0
  epsilon_end: 0.05
model:
  agent_ids: true  # Agents that share weights and see alike could not take different roles.
