# The red side is scripted, unless task.kwargs.ai_red_agents=false makes it a group that learns.
max_steps: 100
opponents: [agent_red]
score: sparse_reward  # A goal decides a game, and the dense rewards do not.
symmetric: true
