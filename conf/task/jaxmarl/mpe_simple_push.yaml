# An adversary keeps an agent from its goal.
teams: [[adversary], [agent]]
