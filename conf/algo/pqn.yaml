# @package _global_
# Q-learning on fresh rollouts, with LayerNorm and no target network (Gallici et al. 2025).
algo:
  recipe: pqn
model:
  layer_norm: before
  agent_ids: true  # Agents that share weights and see alike could not take different roles.
