"""VMAS scenarios as TorchRL envs. VMAS itself is imported only when one is asked for."""

from trl_marl.envs.vmas.assembly import make_vmas_env as make_vmas_env
from trl_marl.envs.vmas.scenarios import scenario_names as scenario_names
