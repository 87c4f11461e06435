# mpe2's simple_adversary with its own defaults: 25 steps.
teams: [[adversary], [agent]]
