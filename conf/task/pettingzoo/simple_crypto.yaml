# mpe2's simple_crypto with its own defaults: 25 steps.
teams: [[eve], [alice, bob]]
