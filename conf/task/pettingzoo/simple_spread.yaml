# mpe2's simple_spread with its own defaults: one team, 25 steps.
kwargs: {}
