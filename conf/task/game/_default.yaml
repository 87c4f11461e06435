# The games take their settings from their own defaults; see docs/games.md.
kwargs: {}
