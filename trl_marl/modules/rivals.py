"""Snapshots of a team that play side by side, as one batched pass of its networks."""

import copy
import logging
from collections.abc import Mapping, Sequence

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.func import functional_call
from torchrl.envs import ExplorationType, set_exploration_type

from trl_marl import keys
from trl_marl.functional.kernels import default_kernels
from trl_marl.modules.lists import ModuleList
from trl_marl.modules.policies import Policy, TeamPolicy

logger = logging.getLogger(__name__)

Weights = dict[str, Tensor]
Entries = dict[NestedKey, Tensor]


class Rivals(nn.Module):
    """Plays a team in some envs, which are dealt out to a few slots.

    A slot holds two snapshots. An env plays the ``held`` one until its next reset, and the
    ``coming`` one from then on, so the cost does not depend on how many a pool has.

    Args:
        members: the team's present policies, on their device.
        envs: those that it plays.
        slots: how many; at most one for each env.

    Attributes:
        weights: ``[2 * slots, ...]``: each slot's held snapshot, and then each one's coming.
        slot: of each of its envs.
        switched: ``[envs]``: whether each has been reset since its slot last moved on.
    """

    def __init__(self, members: Sequence[Policy], envs: slice, slots: int) -> None:
        super().__init__()
        self.present, self.envs, count = TeamPolicy(members), envs, envs.stop - envs.start
        self._frame = copy.deepcopy(self.present).requires_grad_(False).eval()
        self._frame.set_epsilon(0.0)
        self._width = -(-count // min(slots, count))
        self.slots, self._is_batched = -(-count // self._width), True
        self.weights = {
            name: x.expand(2 * self.slots, *x.shape).clone() for name, x in self.snapshot().items()
        }
        device = members[0].head.codec.low.device
        self._home = torch.arange(count, device=device)
        self.slot, self.switched = self._home // self._width, torch.zeros_like(self._home).bool()
        padded = torch.arange(self.slots * self._width, device=device).clamp_max(count - 1)
        self._rows = envs.start + padded.repeat(2)

    def snapshot(self) -> Weights:
        """A copy of the team's present weights and normalisers. It does not explore by epsilon."""
        stored = self.present.state_dict().keys()
        named = (*self.present.named_parameters(), *self.present.named_buffers())
        kept = (x for x in named if x[0] in stored and not x[0].endswith(".head.epsilon"))
        return {name: x.detach().clone() for name, x in kept}

    @torch.no_grad()
    def move_on(self, slots: Sequence[int], coming: Sequence[Mapping[str, Tensor]]) -> None:
        """For slots in which no episode needs the held snapshot any more."""
        index = torch.tensor(slots, device=self.slot.device)
        for name, stacked in self.weights.items():
            stacked[index] = stacked[self.slots + index]
            stacked[self.slots + index] = torch.stack([weights[name] for weights in coming])
        self.switched &= ~torch.isin(self.slot, index)

    @torch.no_grad()
    def try_batching(self, step: TensorDictBase) -> None:
        """Settle, by a trial, whether ``vmap`` can batch its networks. This draws numbers."""
        try:
            with set_exploration_type(ExplorationType.RANDOM):
                self(step)
        except Exception as error:
            self._is_batched = False
            self(step)  # Any other fault shows here.
            logger.warning(
                "The snapshots of %s play one after another, because torch.vmap cannot batch "
                "their network: %s",
                *("+".join(self.present.groups), str(error).partition("\n")[0]),
            )
        self.switched.zero_()

    def _written(self, step: Entries, weights: Weights | None = None) -> Entries:
        data = TensorDict(step, next(iter(step.values())).shape[:1])
        data = (
            self.present(data) if weights is None else functional_call(self._frame, weights, data)
        )
        return {key: data.get(key) for key in self.present.out_keys}

    def _of_snapshots(self, step: Entries, is_init: Tensor) -> Entries:
        shape = (2 * self.slots, self._width)
        given = {key: x.index_select(0, self._rows).unflatten(0, shape) for key, x in step.items()}
        if self._is_batched:
            with default_kernels():
                stacked = torch.vmap(self._written, randomness="different")(given, self.weights)
        else:
            places = [
                self._written(
                    *({key: x[i] for key, x in each.items()} for each in (given, self.weights))
                )
                for i in range(shape[0])
            ]
            stacked = {key: torch.stack([place[key] for place in places]) for key in places[0]}
        self.switched.logical_or_(is_init[self.envs, 0])
        chosen = torch.where(self.switched, self._home + len(self._rows) // 2, self._home)
        return {key: x.flatten(0, 1).index_select(0, chosen) for key, x in stacked.items()}

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        """Write the team's keys for all envs: by snapshots in its own, else by present weights."""
        read = (key for key in self.present.in_keys if key not in self.present.out_keys)
        step = dict(data.select(*read).items(True, True))
        parts = [self._of_snapshots(step, data.get(keys.IS_INIT))]
        if len(self._home) < len(data):
            is_first = self.envs.start == 0
            others = slice(self.envs.stop, None) if is_first else slice(self.envs.start)
            parts.insert(is_first, self._written({key: x[others] for key, x in step.items()}))
        for key in parts[0]:
            data.set(key, torch.cat([part[key] for part in parts]))
        return data


class WithRivals(TensorDictModuleBase):
    """The policy of all groups, with snapshots in some teams' places in some envs."""

    def __init__(self, policy: TeamPolicy, rivals: Sequence[Rivals]) -> None:
        super().__init__()
        pooled = {name for each in rivals for name in each.present.groups}
        self.others = TeamPolicy(x for name, x in policy.policies.items() if name not in pooled)
        self.rivals = ModuleList(rivals)
        self.in_keys = list(dict.fromkeys([*policy.in_keys, keys.IS_INIT]))
        self.out_keys = list(policy.out_keys)

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        for part in (self.others, *self.rivals):
            data = part(data)
        return data
