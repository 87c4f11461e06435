"""Rebuild the policy that a run folder holds."""

import copy
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tensordict.nn import TensorDictModuleBase

from trl_marl import launch
from trl_marl.config import Config, read_config
from trl_marl.config.stored import moved_file, open_run
from trl_marl.envs.external.codec import Codec
from trl_marl.errors import UsageError
from trl_marl.modules import TeamPolicy
from trl_marl.run import folder
from trl_marl.run.machine import choose_device
from trl_marl.run.numpy_policy import NumpyPolicy
from trl_marl.run.policies import read_policy
from trl_marl.run.seeds import Generators
from trl_marl.user_code import Reference

logger = logging.getLogger(__name__)

# Loading plays no episode, so only the policy's own code can have moved.
_MOVABLE = ("model.network", "model.critic_network", "recipe", "algo.recipe")


def load_policy(
    run: str | Path,
    device: str | torch.device = "cpu",
    *,
    best: bool = False,
    trust: bool = False,
    overrides: Sequence[str] = (),
) -> TensorDictModuleBase:
    """A run's deterministic policy, with its normalisers inside.

    It reads ``(group, "observation")`` and writes ``(group, "action")``. A recurrent one needs
    the env that ``prepare_env(env, policy)`` returns.

    Args:
        run: the run folder.
        device: ``cpu``, ``cuda[:N]`` or ``auto``.
        best: take the policy that evaluated best, in place of the latest.
        trust: allow importing the file of a user's network or recipe that the run names. Without
            it no code of the run's is run, and such a policy is refused.
        overrides: the new place of such a file, as in ``["model.network=NEW.py:NAME"]``.
    """
    path, moves = Path(run).expanduser(), [overrides] if isinstance(overrides, str) else overrides
    if moves:  # Reading the config may import a family of the user's.
        _require_trust(path, trust, ", ".join(moves))
    config = open_run(path, moves, _MOVABLE) if moves else None
    return stored_policy(path, best=best, trust=trust, config=config).to(choose_device(device))


def load_numpy_policy(
    run: str | Path,
    device: str | torch.device = "cpu",
    *,
    best: bool = False,
    trust: bool = False,
    overrides: Sequence[str] = (),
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
    """
    policy = load_policy(run, device, best=best, trust=trust, overrides=overrides)
    return NumpyPolicy(policy, codecs_of(Path(run).expanduser()))


def policy_for(config: Config, best: bool = False) -> Any:
    """For a command: the policy of the run that ``open_run`` gave ``config`` for."""
    policy = stored_policy(Path(str(config.out)), best=best, trust=True, config=config)
    return policy.to(choose_device(config.device))


def codecs_of(run: Path) -> dict[str, Codec]:
    """How the run's external env writes observations and actions, by group."""
    spaces = folder.read_record(run).get("spaces") or {}
    return {name: Codec.from_description(description) for name, description in spaces.items()}


def stored_policy(run: Path, *, best: bool, trust: bool, config: Config | None = None) -> Any:
    """On the CPU. ``config`` says where the user's files are now; by default the run's own does."""
    saved = read_policy(run, best)
    with Generators(torch.device("cpu")).preserved():
        if saved["description"] is None:
            policy = _built_by_recipe(run, trust, config)
        else:
            policy = _built_from_description(run, saved["description"], trust, config)
    try:
        policy.load_state_dict(saved["weights"])
    except (RuntimeError, KeyError, TypeError, ValueError) as error:
        raise UsageError(
            f"The policy of {run} does not match its description, or the code that builds it has "
            f"changed: {error}"
        ) from None
    policy = policy.deterministic() if hasattr(policy, "deterministic") else policy
    return policy.requires_grad_(False).eval()


def _require_trust(run: Path, trust: bool, what: str) -> None:
    if not trust:
        raise UsageError(
            f"The policy of {run} is built by {what}, and loading it runs that code. If you trust "
            "it, pass trust=True."
        )


def _moved(run: Path, setting: str, text: str) -> UsageError:
    return UsageError(
        f"{moved_file(run, setting, text)} load_policy takes the path in `overrides`."
    )


def _built_from_description(
    run: Path, description: Any, trust: bool, config: Config | None
) -> TeamPolicy:
    try:
        architectures = [entry["actor"]["architecture"] for entry in description]
        users = [each for each in architectures if each.get("network")]
        if named := sorted({str(each["network"]) for each in users}):
            _require_trust(run, trust, f"the network {', '.join(named)}")
            # The config follows a file that has moved since this policy was written.
            present = (config or read_config(run / folder.CONFIG)).model.network
            for each in users if present and len(named) == 1 else ():
                each["network"] = present
        for text in sorted({each["network"] for each in users}):
            if (file := Reference.parse(text).file) and not file.is_file():
                raise _moved(run, "model.network", text)
            logger.info("Importing the run's network %s", text)
        return TeamPolicy.from_description(description)
    except UsageError:
        raise
    except (RuntimeError, KeyError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"The policy of {run} does not match its description: {error}") from None


def _built_by_recipe(run: Path, trust: bool, config: Config | None) -> Any:
    """Run the recipe as far as ``build.run``, on the task that it trained on."""
    record = folder.read_record(run)
    script = record.get("script")
    named = [x.get("reference") for k, x in record.get("sources", {}).items() if "recipe" in k]
    if not (named or script):
        raise UsageError(
            f"The policy of {run} holds a module of your own, and the run names no recipe that "
            "builds it. Train through recipe=FILE.py or build.main, or build it yourself and load "
            f"the 'weights' entry of {folder.POLICY}."
        )
    # Before anything reads the config, which may import a family of the user's.
    _require_trust(run, trust, f"the recipe {named[0] if named else script}")
    trained = read_config(run / folder.CONFIG)
    config = copy.deepcopy(config or open_run(run))
    recipe = config.recipe or config.script or ""
    if (file := Reference.parse(recipe).file) and not file.is_file():
        raise _moved(run, "recipe", recipe)
    config.task.kwargs, config.task.max_steps = trained.task.kwargs, trained.task.max_steps
    config.device, config.resuming, config.init_from = "cpu", True, None
    return launch.rehearse(config).policy
