# Three predators chase a faster prey.
teams: [[adversary], [agent]]
