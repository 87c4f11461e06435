"""Small functions from a config to the parts of a run. Recipes are written with these."""

from trl_marl.build.launch import main
from trl_marl.build.machine import require_memory
from trl_marl.build.training import collector, run, task

__all__ = ["collector", "main", "require_memory", "run", "task"]
