# mpe2's simple_speaker_listener with its own defaults: one team, 25 steps.
kwargs: {}
