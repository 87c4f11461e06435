# Level-Based Foraging, 50 steps. The rewards of all agents add up to the share of food collected.
team_reward: sum
