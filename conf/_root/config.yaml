# The order in which the groups are merged; a later one wins. Overrides come last of all.
# The settings themselves, with their defaults, are the dataclasses of trl_marl.config.
defaults:
  - _self_
  - model: null
  - algo: null
  - task: null
  - preset: null
  # Hydra only composes here. Reading its own settings would take half of the time.
  - override hydra/output: null
  - override hydra/launcher: null
  - override hydra/sweeper: null
  - override hydra/help: null
  - override hydra/hydra_help: null
  - override hydra/hydra_logging: null
  - override hydra/job_logging: null
  - override hydra/env: null
