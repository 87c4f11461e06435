# Two agents hide their goal from an adversary.
teams: [[adversary], [agent]]
