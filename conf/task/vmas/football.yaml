# The red side is scripted, unless task.kwargs.ai_red_agents=false makes it a group that learns.
max_steps: 100
opponents: [agent_red]
