"""Load a run's policy, for TorchRL or for a plain loop."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tensordict.nn import TensorDictModuleBase

from trl_marl.build.env import roster_of
from trl_marl.build.stored import require_trust, stored_policy
from trl_marl.config import Config
from trl_marl.config.stored import open_run
from trl_marl.envs.external.codec import Codec
from trl_marl.errors import UsageError, suggest
from trl_marl.run import folder
from trl_marl.run.machine import choose_device
from trl_marl.run.numpy_policy import NumpyPolicy
from trl_marl.run.policies import locate, read_policy

# Loading plays no episode, so only the policy's own code can have moved.
_MOVABLE = ("model.network", "model.critic_network", "recipe", "algo.recipe")


def load_policy(
    run: str | Path,
    device: str | torch.device = "cpu",
    *,
    best: bool = False,
    trust: bool = False,
    overrides: Sequence[str] = (),
    team: str | None = None,
) -> TensorDictModuleBase:
    """A run's deterministic policy, with its normalisers inside.

    It reads ``(group, "observation")`` and writes ``(group, "action")``. A recurrent one needs
    the env that ``prepare_env(env, policy)`` returns.

    Args:
        run: the run folder, or a policy file in it, such as a snapshot of self-play.
        device: ``cpu``, ``cuda[:N]`` or ``auto``.
        best: take the policy that evaluated best, in place of the latest.
        trust: allow importing the file of a user's network or recipe that the run names. Without
            it no code of the run's is run, and such a policy is refused.
        overrides: the new place of such a file, as in ``["model.network=NEW.py:NAME"]``.
        team: take only this team, named by any of its groups.
    """
    path, moves = locate(run)[0], [overrides] if isinstance(overrides, str) else overrides
    if moves:  # Reading the config may import a family of the user's.
        require_trust(path, trust, ", ".join(moves))
    config = open_run(path, moves, _MOVABLE) if moves else None
    groups = () if team is None else _groups_of(path, team, trust)
    policy = stored_policy(run, best=best, trust=trust, config=config, groups=groups)
    return policy.to(choose_device(device))


def _groups_of(run: Path, team: str, trust: bool) -> Sequence[str]:
    if not (teams := folder.read_record(run).get("teams")):  # In format 1 only the env knows.
        if (task := (config := open_run(run)).task).scenario or task.factory:
            require_trust(run, trust, f"the teams of {task.scenario or task.factory}")
        teams = roster_of(config).teams
    known = {name: groups for groups in teams for name in (*groups, "+".join(groups))}
    if team not in known:
        raise UsageError(f"{run} has no team or group '{team}'. {suggest(team, known)}")
    return known[team]


def load_numpy_policy(
    run: str | Path,
    device: str | torch.device = "cpu",
    *,
    best: bool = False,
    trust: bool = False,
    overrides: Sequence[str] = (),
    team: str | None = None,
) -> NumpyPolicy:
    """A run's deterministic policy for a plain loop.

    Call ``policy.reset()`` before each episode, then ``policy(observations, infos, agents)`` with
    dicts by agent, as PettingZoo gives them, for a dict of actions.

    Args:
        run: the run folder.
        device: where the policy computes; ``cpu``, ``cuda[:N]`` or ``auto``.
        best: take the policy that evaluated best, in place of the latest.
        trust: allow importing the file of a user's network or recipe that the run names.
        overrides: the new place of such a file, as in ``["model.network=NEW.py:NAME"]``.
        team: act only for this team, named by any of its groups.
    """
    policy = load_policy(run, device, best=best, trust=trust, overrides=overrides, team=team)
    groups = [entry["group"] for entry in read_policy(run, best)["groups"]] if team else []
    others = [agent for x in groups if x["name"] not in policy.groups for agent in x["agents"]]
    return NumpyPolicy(policy, codecs_of(locate(run)[0]), others)


def policy_for(config: Config, best: bool = False) -> Any:
    """For a command: the policy of the run that ``open_run`` gave ``config`` for."""
    policy = stored_policy(Path(str(config.out)), best=best, trust=True, config=config)
    return policy.to(choose_device(config.device))


def codecs_of(run: Path) -> dict[str, Codec]:
    """How the run's external env writes observations and actions, by group."""
    spaces = folder.read_record(run).get("spaces") or {}
    return {name: Codec.from_description(description) for name, description in spaces.items()}
