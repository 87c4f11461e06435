# mpe2's simple_push with its own defaults: 25 steps.
teams: [[adversary], [agent]]
