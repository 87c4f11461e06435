"""What all losses share: key names, the masks of a mean, and whose reward a critic predicts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.objectives import LossModule

from trl_marl import keys
from trl_marl.errors import UsageError
from trl_marl.functional.masked import any_active, masked_mean
from trl_marl.functional.returns import lambda_returns, n_step_returns, shift_back, td_target
from trl_marl.modules.critics import Payoff
from trl_marl.modules.reading import in_next, pick, read, read_alive
from trl_marl.team import Group, Roster


class TeamLoss(LossModule):
    """A loss over ``groups``. It returns ``loss_*`` scalars, diagnostics, and tensors for hooks.

    In ``set_keys``, a plain name for a per-agent entry is looked up under each group, and a tuple
    is the whole key. An optional ``"valid"`` at the root masks padding.
    """

    def __init__(self, groups: Iterable[Group]) -> None:
        super().__init__()
        self.members = tuple(groups)
        self.groups = tuple(group.name for group in self.members)
        self.group = self.members[0]

    @property
    def default_keys(self) -> type:
        return self._AcceptedKeys

    def _forward_value_estimator_keys(self, **_: NestedKey) -> None:
        """There is no TorchRL value estimator to tell."""

    def key(self, name: str, group: Group | None = None) -> NestedKey:
        key = getattr(self.tensor_keys, name)
        return ((group or self.group).name, key) if isinstance(key, str) else key

    def valid(self, data: TensorDictBase) -> Tensor:
        """``[..., 1, 1]``: the real steps."""
        if data.get(keys.VALID, None) is None:
            return torch.ones_like(read_alive(data, self.group)[..., :1, :])
        return read(data, keys.VALID, 1).unsqueeze(-1)

    def acting(self, data: TensorDictBase, group: Group | None = None) -> Tensor:
        """``[..., n, 1]``: the real steps of living agents."""
        alive = read_alive(data, group or self.group)
        return alive if data.get(keys.VALID, None) is None else alive & self.valid(data)

    def target_pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        """Each network that has a lagged copy, with that copy."""
        return []

    def _alive_keys(self) -> list[NestedKey]:
        return [(group.name, keys.ALIVE) for group in self.members if group.has_alive]


def network_mean(x: Tensor, mask: Tensor, copies: int) -> Tensor:
    """The masked mean for a shared network; for separate ones, the sum of each one's own mean."""
    return masked_mean(x, mask) if copies == 1 else masked_mean(x, mask, keep=-2).sum()


def networks_in_use(mask: Tensor, copies: int, agents: Tensor | None = None) -> Tensor:
    """``[copies]``: which networks have an entry in ``mask``, among those of ``agents``."""
    if copies == 1:
        return any_active(pick(mask, agents)).any(0, keepdim=True)
    active = any_active(mask)
    if agents is None:
        return active
    return active & (torch.arange(copies, device=mask.device)[:, None] == agents).any(1)


def report(**values: Tensor) -> TensorDictBase:
    """Only the ``loss_*`` entries keep their gradient."""
    return TensorDict({k: v if k.startswith("loss") else v.detach() for k, v in values.items()})


def unique(*key_lists: Iterable[NestedKey]) -> list[NestedKey]:
    return list(dict.fromkeys(key for key_list in key_lists for key in key_list))


class ReturnLoss(TeamLoss):
    """A loss on predictions of a return: the team's, or each agent's own.

    A team's return goes on while the episode does, and counts on every real step. An agent's ends
    when the agent does, and counts while it lives.
    """

    @dataclass
    class _AcceptedKeys:
        action: NestedKey = keys.ACTION
        reward: NestedKey = keys.REWARD
        done: NestedKey = keys.DONE
        terminated: NestedKey = keys.TERMINATED

    def __init__(
        self,
        roster: Roster,
        groups: Sequence[str],
        payoff: Payoff,
        gamma: float,
        n_step: int = 1,
        td_lambda: float | None = None,
    ) -> None:
        super().__init__(roster[name] for name in groups)
        if td_lambda is not None and n_step > 1:
            raise UsageError("Targets are either n-step or TD(lambda). Set only one of the two.")
        self.roster, self.payoff = roster, payoff
        self.gamma, self.n_step, self.td_lambda = gamma, n_step, td_lambda
        team = [roster[name] for name in roster.team_of(groups[0])]
        self.paid = team if payoff == "team" else [self.group]

    def _return_keys(self) -> list[NestedKey]:
        following = [self.key("reward", group) for group in self.paid] + self._alive_keys()
        following += [self.tensor_keys.done, self.tensor_keys.terminated]
        return self._alive_keys() + [in_next(key) for key in following]

    def reward(self, data: TensorDictBase) -> Tensor:
        """``[..., n, 1]``, or ``[..., 1, 1]`` for a team."""
        rewards = [read(data, in_next(self.key("reward", g)), g.size, 1) for g in self.paid]
        if self.payoff == "agent":
            return rewards[0]
        total = torch.cat(rewards, -2).sum(-2, keepdim=True)
        return total if self.roster.team_reward == "sum" else total / sum(g.size for g in self.paid)

    def terminated(self, data: TensorDictBase) -> Tensor:
        ended = read(data, in_next(self.tensor_keys.terminated), 1).unsqueeze(-1)
        if self.payoff == "team" or not self.group.has_alive:
            return ended
        return ended | ~read_alive(data.get(keys.NEXT), self.group)

    def stop(self, data: TensorDictBase) -> Tensor:
        """Where the next entry of a sequence is not the next step."""
        if data.ndim != 2:
            raise UsageError(f"Multi-step returns need [batch, time], not {list(data.shape)}.")
        done = read(data, in_next(self.tensor_keys.done), 1).unsqueeze(-1)
        return done | ~shift_back(self.valid(data))

    def counted(self, data: TensorDictBase, rows: int) -> Tensor:
        """``[..., rows, 1]``: the entries whose prediction is trained."""
        mask = self.valid(data) if self.payoff == "team" else self.acting(data)
        return mask.expand(*data.batch_size, rows, 1)

    def returns(self, data: TensorDictBase, next_value: Tensor) -> Tensor:
        """Targets from the value of what each step led to, ``[..., rows, 1]``."""
        reward, terminated = self.reward(data), self.terminated(data)
        if data.get(keys.DISCOUNT, None) is not None:
            discount = read(data, keys.DISCOUNT, 1).unsqueeze(-1)
            return td_target(reward, next_value, terminated, discount)
        if self.td_lambda is None and self.n_step == 1:
            return td_target(reward, next_value, terminated, self.gamma)
        sequence = (reward, next_value, terminated, self.stop(data), self.gamma)
        if self.td_lambda is None:
            return n_step_returns(*sequence, self.n_step)
        return lambda_returns(*sequence, self.td_lambda)
