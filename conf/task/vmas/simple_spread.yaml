max_steps: 100
kwargs:
  n_agents: 3
