# Three walkers carry a package; one team.
kwargs: {}
