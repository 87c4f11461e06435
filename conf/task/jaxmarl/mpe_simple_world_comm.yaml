# Predators with a leader who speaks, against prey that forage.
teams: [[leadadversary, adversary], [agent]]
