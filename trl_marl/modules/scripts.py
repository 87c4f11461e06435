"""Actors that do not learn: random play, a function of the user's, or a VMAS heuristic."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Self

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from trl_marl import keys, user_code
from trl_marl.descriptions import RANDOM
from trl_marl.errors import UsageError, blamed
from trl_marl.modules.actors import Outputs
from trl_marl.modules.heads import uniform_actions
from trl_marl.modules.reading import ActionCodec, pick, read_legal
from trl_marl.team import Group


class Script(TensorDictModuleBase):
    """Gives ``action``, ``[..., n, components]``, for a ``GivenHead``.

    Args:
        group: whom it plays.
        source: ``random`` for uniform legal actions, or ``FILE.py:NAME`` or ``module:NAME``. That
            is a function from the group's observations, ``[envs, n, ...]``, to its actions, which
            also gets an argument ``action_mask`` if it has one; or a heuristic class of VMAS.
    """

    computes_directly = True

    def __init__(self, group: Group, source: str) -> None:
        super().__init__()
        self.group, self.source, self.codec = group, source, ActionCodec(group)
        self.in_keys, self.out_keys = [(group.name, keys.OBSERVATION)], [(group.name, keys.ACTION)]
        self._function = None if source == RANDOM else _function_of(source, group)
        self._takes_mask = False
        with suppress(TypeError, ValueError):  # A built-in function shows no signature.
            self._takes_mask = keys.ACTION_MASK in inspect.signature(self._function).parameters  # type: ignore[arg-type]

    def compute(self, data: TensorDictBase, agents: Tensor | None, unroll: bool) -> Outputs:
        group, space, legal = self.group, self.group.action, read_legal(data, self.group)
        shape, device = (*data.batch_size, group.size), self.codec.low.device
        if self._function is None:
            like = torch.empty(*shape, space.width, device=device)
            return {keys.ACTION: pick(uniform_actions(self.codec, like, legal), agents)}
        mask = {keys.ACTION_MASK: legal} if self._takes_mask else {}
        given = self._function(data.get(self.in_keys[0]).clone(), **mask)
        action = torch.as_tensor(given, device=device)
        wanted = shape if space.kind == "discrete" else (*shape, space.components)
        if action.shape != wanted or (action.is_floating_point() and not space.continuous):
            raise UsageError(
                f"{self.source} must give the {space.kind} actions of '{group.name}' as "
                f"{'floats' if space.continuous else 'integers'} of shape {list(wanted)}, not as "
                f"{action.dtype} of shape {list(action.shape)}. Change it, or set `actions`."
            )
        action = action.reshape(*shape, space.components)
        if space.continuous:
            action = action.float().clamp(self.codec.low, self.codec.high)
        return {keys.ACTION: pick(action if space.continuous else action.long(), agents)}

    def describe(self) -> dict[str, Any]:
        return {"kind": "script", "source": self.source}

    @classmethod
    def from_description(cls, group: Group, description: Mapping[str, Any]) -> Self:
        """This imports the user's file."""
        return cls(group, description["source"])


def _function_of(source: str, group: Group) -> Callable[..., Any]:
    found = user_code.load(source, f"The policy of '{group.name}'", default="policy")
    if not (isinstance(found, type) and hasattr(found, "compute_action")):
        return found
    if not group.action.continuous:
        raise UsageError(
            f"The heuristic {source} gives continuous actions, and '{group.name}' takes "
            f"{group.action.kind} ones. Use actions=continuous, with algorithms that take those."
        )
    with blamed(f"The heuristic {source} cannot be built"):
        heuristic, reach = found(continuous_action=True), group.action.high[0]

    def of_each_agent(observation: Tensor) -> Tensor:
        actions = heuristic.compute_action(observation.flatten(0, -2), reach)
        return actions.unflatten(0, observation.shape[:-1])

    return of_each_agent
