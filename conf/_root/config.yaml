# The order in which the groups are merged; a later one wins. Overrides come last of all.
# The settings themselves, with their defaults, are the dataclasses of trl_marl.config.
defaults:
  - _self_
  - model: null
  - algo: null
  - task: null
  - preset: null
