"""Everything around a training loop: the run folder, logs, evaluation, checkpoints and ranks.

Recipes reach it through ``build.run``. Importing this package does not import torch.
"""
