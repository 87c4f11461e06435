# mpe2's simple_tag with its own defaults: 25 steps.
teams: [[adversary], [agent]]
