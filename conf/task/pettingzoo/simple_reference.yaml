# mpe2's simple_reference with its own defaults: one team, 25 steps.
kwargs: {}
