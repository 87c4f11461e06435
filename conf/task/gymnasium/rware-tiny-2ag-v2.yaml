# The robot warehouse, 500 steps. The rewards of all agents add up to the shelves delivered.
team_reward: sum
