"""Small batched games with known solutions: the tasks ``game/NAME``."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from trl_marl.envs.games import classics, cues, meetings, structured
from trl_marl.envs.games.game import ALL_KINDS, Game, Setup
from trl_marl.errors import UsageError, suggest
from trl_marl.team import ActionKind

GAMES: dict[str, Any] = {
    "match": cues.Match,
    "memory": cues.Memory,
    "masks": cues.Masks,
    "dying": cues.Dying,
    "unlike": cues.Unlike,
    "mixed": cues.Mixed,
    "picture": structured.Picture,
    "crowd": structured.Crowd,
    "message": structured.Message,
    "truncation": classics.Truncation,
    "hidden_bit": classics.HiddenBit,
    "xor": classics.Xor,
    "simultaneous": classics.Simultaneous,
    "product": classics.Product,
    "two_step": classics.TwoStep,
    "non_monotonic": classics.NonMonotonic,
    "rps": meetings.RockPaperScissors,
    "conventions": meetings.Conventions,
}


def make_game(
    name: str,
    *,
    num_envs: int = 1,
    seed: int = 0,
    device: torch.device | str = "cpu",
    actions: str = "auto",
    prefer: Sequence[ActionKind] = ALL_KINDS,
    max_steps: int | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> Game:
    """Build the game ``name``. ``prefer`` lists the action kinds that settle ``actions="auto"``."""
    if name not in GAMES:
        raise UsageError(f"There is no game '{name}'. {suggest(name, GAMES)}")
    game = GAMES[name]
    if actions != "auto" and actions not in game.kinds:
        raise UsageError(
            f"game/{name} has {' or '.join(game.kinds)} actions, not {actions}. Use actions=auto."
        )
    wanted = prefer if actions == "auto" else (actions,)
    # If the algorithm takes none of the game's kinds, its own check names those that fit.
    kinds = tuple(kind for kind in wanted if kind in game.kinds) or game.kinds
    _check_arguments(name, kwargs or {})
    setup = Setup(num_envs, torch.device(device), kinds, max_steps)  # type: ignore[arg-type]
    env = game(setup, **(kwargs or {}))
    env._set_seed(seed)
    return env


def _check_arguments(name: str, kwargs: Mapping[str, Any]) -> None:
    _self, _setup, *parameters = inspect.signature(GAMES[name].__init__).parameters.values()
    defaults = {parameter.name: parameter.default for parameter in parameters}
    for key, value in kwargs.items():
        if key not in defaults:
            raise UsageError(f"game/{name} has no argument '{key}'. {suggest(key, defaults)}")
        if isinstance(defaults[key], bool) and not isinstance(value, bool):
            raise UsageError(f"task.kwargs.{key} must be true or false, not {value!r}.")
