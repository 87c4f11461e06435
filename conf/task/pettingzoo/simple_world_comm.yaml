# mpe2's simple_world_comm with its own defaults: 25 steps.
teams: [[leadadversary, adversary], [agent]]
