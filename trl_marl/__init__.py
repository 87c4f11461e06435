"""Multi-agent reinforcement learning on TorchRL and VMAS."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trl_marl.build.env import make_env
    from trl_marl.commands.load import load_numpy_policy, load_policy
    from trl_marl.commands.train import train
    from trl_marl.modules import prepare_env

__all__ = ["load_numpy_policy", "load_policy", "make_env", "prepare_env", "train"]

# Imported on first use, so that `import trl_marl` and `trl-marl --help` need no torch.
_HOMES = {
    "load_numpy_policy": "commands.load",
    "load_policy": "commands.load",
    "make_env": "build.env",
    "prepare_env": "modules",
    "train": "commands.train",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("trl-marl")
    if name not in _HOMES:
        raise AttributeError(f"module 'trl_marl' has no attribute '{name}'")
    return getattr(importlib.import_module(f"trl_marl.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
