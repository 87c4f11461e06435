import numpy as np
import torch

from trl_marl import user_code
from trl_marl.envs.vmas import objects


def test_libraries_outside_site_packages_are_not_walked(monkeypatch):
    def users_function():
        return torch.ones(1)

    monkeypatch.setattr(user_code, "_LIBRARY_FOLDERS", ("<",))
    monkeypatch.setattr(users_function, "__module__", "_vmas_scenario_own")
    assert [objects.contents(x) for x in (torch, np, torch.nn.Module)] == [None] * 3
    assert objects.contents(users_function)["torch"] is torch
