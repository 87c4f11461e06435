"""Policies that play where they were not trained: on the other side, or among strangers."""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from trl_marl import keys
from trl_marl.modules.actors import Outputs
from trl_marl.modules.policies import Policy
from trl_marl.team import Group


class Mirrored(Policy):
    """A group of the other team, played by the very weights of ``source``.

    It is stored as an ordinary policy with a copy of them.

    Args:
        source: the policy of one group.
        opposite: for each group of the source's team, the other team's that matches it.
    """

    def __init__(self, source: Policy, opposite: Mapping[str, Group]) -> None:
        super().__init__(source.actor, source.head, source.carried.get(keys.MEMORY, 0))
        self._source = (source,)  # As a child, it would store its weights once more.
        self._opposite, self.group, self.frozen = opposite, opposite[source.group.name], True
        self._swap = {name: group.name for name, group in opposite.items()}
        self._swap |= {theirs: ours for ours, theirs in self._swap.items()}
        self.in_keys = list(map(self._swapped, source.in_keys))
        self.out_keys = list(map(self._swapped, source.out_keys))

    def _swapped(self, key: NestedKey) -> NestedKey:
        if isinstance(key, str):
            return self._swap.get(key, key)
        at = key[0] == keys.NEXT
        return (*key[:at], self._swap.get(key[at], key[at]), *key[at + 1 :])

    def _as_seen_by_source(self, data: TensorDictBase) -> TensorDictBase:
        entries = data.exclude(keys.NEXT).copy().items()
        return data.empty().update({self._swapped(key): value for key, value in entries})

    def outputs(self, data: TensorDictBase, *args: Any, **kwargs: Any) -> Outputs:
        return self._source[0].outputs(self._as_seen_by_source(data), *args, **kwargs)

    def act(self, data: TensorDictBase, explore: bool, action_only: bool = True) -> TensorDictBase:
        (source,) = self._source
        acted = source.act(self._as_seen_by_source(data), explore, action_only)
        for theirs, ours in zip(source.out_keys, self.out_keys, strict=True):
            if (value := acted.get(theirs, None)) is not None:
                data.set(ours, value)
        return data

    def describe_actor(self) -> dict[str, Any] | None:
        if (description := super().describe_actor()) is None:
            return None
        if layouts := description.get("architecture", {}).get("observation_of"):
            ours = {name: layouts[name] for name in self._opposite if name in layouts}
            description["architecture"]["observation_of"] = {self._swap[k]: ours[k] for k in ours}
        if "team" in description:
            description["team"] = [
                self._opposite[x["name"]].describe() for x in description["team"]
            ]
        return description


class Halves(TensorDictModuleBase):
    """One group whose first ``count`` agents follow one policy, and the others a second.

    Each policy computes for the whole group, and has a memory of its own.

    Args:
        explores: whether actions are drawn as in training.
    """

    def __init__(self, first: Policy, second: Policy, count: int, explores: bool) -> None:
        super().__init__()
        self.group, self.count, self.explores = first.group, count, explores
        self._policies = (first, second)  # As children, they would each ask the env for a memory.
        self.weights = torch.nn.ParameterList([*first.parameters(), *second.parameters()])
        self.carried = {
            f"{key}_{i}": width
            for i, policy in enumerate(self._policies)
            for key, width in policy.carried.items()
        }
        name, own = self.group.name, {*first.carried, *second.carried}
        read = (x for policy in self._policies for x in policy.in_keys if x[-1] not in own)
        self.in_keys = [*dict.fromkeys(read), *((name, key) for key in self.carried)]
        self.out_keys = [(name, keys.ACTION), *((keys.NEXT, name, key) for key in self.carried)]

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        name, actions = self.group.name, list[Tensor]()
        for i, policy in enumerate(self._policies):
            step = data.exclude(keys.NEXT).copy()
            for key in policy.carried:
                step.set((name, key), step.get((name, f"{key}_{i}")))
            actions.append(policy.act(step, self.explores).get((name, keys.ACTION)))
            for key in policy.carried:
                data.set((keys.NEXT, name, f"{key}_{i}"), step.get((keys.NEXT, name, key)))
        halves = (x.tensor_split([self.count], data.ndim)[i] for i, x in enumerate(actions))
        return data.set((name, keys.ACTION), torch.cat(list(halves), data.ndim))
