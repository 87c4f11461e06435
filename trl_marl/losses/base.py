"""What all losses share: key names, the masks of a mean, and whose reward a critic predicts."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.objectives import LossModule, ValueEstimators

from trl_marl import keys
from trl_marl.errors import UsageError
from trl_marl.functional.masked import network_mean
from trl_marl.functional.returns import (
    lambda_returns,
    n_step_returns,
    shift_back,
    td_target,
    team_reward,
)
from trl_marl.modules.critics import Payoff
from trl_marl.modules.reading import in_next, pick, read, read_alive
from trl_marl.team import Group, Roster


class TeamLoss(LossModule):
    """A loss over ``groups``. It returns ``loss_*`` scalars, diagnostics, and tensors for hooks.

    In ``set_keys``, a plain name for a per-agent entry is looked up under each group, and a tuple
    is the whole key. An optional ``"valid"`` at the root masks padding.

    A subclass may add ``loss_*`` scalars to what ``forward`` returns. Learners minimise their sum,
    log each, and also train any layers that the subclass holds.

    Attributes:
        extra_keys: what else a subclass reads, such as ``("next", group, "info", NAME)``.
            Minibatches and replay hold only what ``in_keys`` lists, which includes these.
    """

    extra_keys: Sequence[NestedKey] = ()
    # The attributes that hold networks with an optimiser of their own, or with none.
    _NETWORKS = (
        "policy",
        "policies",
        "critic",
        "mixer",
        "next_actions",
        "temperature",
        "joint_temperature",
    )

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

    def make_value_estimator(self, value_type: Any = None, **hyperparams: Any) -> Self:
        raise UsageError(
            f"{type(self).__name__} estimates no returns. Call make_value_estimator on the "
            "critic's loss. On-policy, any estimator can write the advantage that set_keys names."
        )

    def own_parameters(self) -> list[nn.Parameter]:
        """The trainable weights outside its networks: those of the layers that a subclass adds."""
        networks = (self._modules.get(name) for name in self._NETWORKS)
        known = {id(p) for part in networks if part is not None for p in part.parameters()}
        return [p for p in self.parameters() if p.requires_grad and id(p) not in known]

    def key(self, name: str, group: Group | None = None) -> NestedKey:
        """The whole key of a ``set_keys`` name, under ``group`` or the loss's first."""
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

    def masked_mean(self, x: Tensor, data: TensorDictBase, agents: Tensor | None = None) -> Tensor:
        """A scalar loss from ``x``, ``[..., agents, width]``, reduced as the built-in terms are.

        Padding and dead agents do not count, and separate networks each get their own mean.

        Args:
            x: a row for each of ``agents``, after the batch axes of ``data``.
            data: the minibatch.
            agents: the index that ``forward`` was given; None for the whole group.
        """
        acting = pick(self.acting(data), agents)
        if x.shape[:-1] != acting.shape[:-1]:
            raise UsageError(
                f"masked_mean takes [batch, time, agents, width], here {list(acting.shape[:-1])} "
                f"and a last axis, not {list(x.shape)}. Keep that axis with keepdim=True, and in "
                "an agent's turn give only the rows `agents`."
            )
        copies = getattr(self._modules.get("policy"), "copies", getattr(self, "copies", 1))
        return network_mean(x, acting, copies)

    def target_pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        """Each network that has a lagged copy, with that copy."""
        return []

    def _show_targets(self) -> None:
        """TorchRL's ``SoftUpdate`` and ``HardUpdate`` look for a child with a name like this.

        It is empty, so that no weight is stored twice; the two properties give the tensors.
        """
        self._modules["target_network_params"] = nn.Module()

    @property
    def network_params(self) -> TensorDictBase:
        return self._weights_of(0)

    @property
    def target_network_params(self) -> TensorDictBase:
        return self._weights_of(1)

    def _weights_of(self, side: int) -> TensorDictBase:
        weights = (p for pair in self.target_pairs() for p in pair[side].parameters())
        return TensorDict({str(index): weight for index, weight in enumerate(weights)})

    def _alive_keys(self) -> list[NestedKey]:
        return [(group.name, keys.ALIVE) for group in self.members if group.has_alive]


def report(**values: Tensor) -> TensorDictBase:
    """Only the ``loss_*`` entries keep their gradient."""
    return TensorDict({k: v if k.startswith("loss") else v.detach() for k, v in values.items()})


def outputs_of(
    loss: TeamLoss, data: TensorDictBase, agents: Tensor | None = None
) -> dict[str, Tensor]:
    """As a dict. A subclass whose agents never take turns need not accept ``agents``."""
    try:
        outputs = loss(data) if agents is None else loss(data, agents)
    except TypeError:
        if agents is None or _accepts(loss.forward, data, agents):
            raise
        raise UsageError(
            f"Agents take turns here, so {type(loss).__name__} needs forward(data, agents=None). "
            "Pass `agents` on to super().forward and to masked_mean."
        ) from None
    if not hasattr(outputs, "items"):
        raise UsageError(
            f"{type(loss).__name__}.forward must return its terms by name, as super().forward "
            f"does, not a {type(outputs).__name__}."
        )
    return dict(outputs.items())


def _accepts(function: Any, *arguments: Any) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    return True


def total_loss(outputs: Mapping[str, Tensor]) -> Tensor:
    """The sum of the ``loss_*`` terms."""
    terms = {name: value for name, value in outputs.items() if name.startswith("loss")}
    for name, value in terms.items():
        if value.ndim:
            raise UsageError(
                f"'{name}' has shape {list(value.shape)}, and a loss term must be a scalar. Reduce "
                "it, as with self.masked_mean(x, data, agents)."
            )
    if not terms:
        raise UsageError(f"A loss must return a 'loss_*' term, not just {list(outputs)}.")
    first, *others = terms.values()
    return sum(others, first)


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

    def make_value_estimator(self, value_type: Any = None, **hyperparams: Any) -> Self:
        """Choose the targets as on a TorchRL loss; they keep our masks and team rewards.

        Args:
            value_type: ``TD0``, ``TD1``, ``TDLambda`` or ``GAE`` of TorchRL's ``ValueEstimators``.
                None keeps the present kind.
            hyperparams: ``gamma`` and ``lmbda``; by default the present values.
        """
        fixed = {ValueEstimators.TD0: 0.0, ValueEstimators.TD1: 1.0}
        kinds = [None, *fixed, ValueEstimators.TDLambda, ValueEstimators.GAE]
        known = ["gamma"] if value_type in list(fixed) else ["gamma", "lmbda"]
        if value_type not in kinds or any(name not in known for name in hyperparams):
            raise UsageError(
                f"{type(self).__name__} cannot use {value_type} with {sorted(hyperparams)}: "
                "TorchRL's estimators know no groups or masks. Use ValueEstimators.TD0 or TD1 with "
                "gamma, or TDLambda or GAE with gamma and lmbda, or override `returns`."
            )
        self.gamma = hyperparams.get("gamma", self.gamma)
        if value_type is not None or "lmbda" in hyperparams:
            self._set_lambda(fixed.get(value_type, hyperparams.get("lmbda")))
        return self

    def _set_lambda(self, value: float | None) -> None:
        """None asks for TD(lambda) with the present lambda, or else with TorchRL's default."""
        chosen = (self.td_lambda or 0.95) if value is None else value
        self.n_step, self.td_lambda = 1, chosen or None

    def _return_keys(self) -> list[NestedKey]:
        following = [self.key("reward", group) for group in self.paid] + self._alive_keys()
        following += [self.tensor_keys.done, self.tensor_keys.terminated]
        return self._alive_keys() + [in_next(key) for key in following]

    def reward(self, data: TensorDictBase) -> Tensor:
        """``[..., n, 1]``, or ``[..., 1, 1]`` for a team."""
        rewards = [read(data, in_next(self.key("reward", g)), g.size, 1) for g in self.paid]
        if self.payoff == "team":
            return team_reward(torch.cat(rewards, -2), self.roster.team_reward)
        return data.get((keys.NEXT, self.group.name, keys.OWN_REWARD), rewards[0])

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

    def error_mean(self, x: Tensor, data: TensorDictBase, copies: int = 1) -> Tensor:
        """A scalar loss from ``[..., rows, width]``, with the weights of prioritised replay."""
        if data.get(keys.IMPORTANCE, None) is not None:
            x = x * read(data, keys.IMPORTANCE, 1).unsqueeze(-1)
        return network_mean(x, self.counted(data, x.shape[-2]), copies)

    def returns(self, data: TensorDictBase, next_value: Tensor) -> Tensor:
        """Targets from the value of what each step led to, ``[..., rows, 1]``."""
        reward, terminated = self.reward(data), self.terminated(data)
        if data.get(keys.DISCOUNT, None) is not None:
            if self.td_lambda is not None:
                raise UsageError("TD(lambda) needs sequences. Give Replay a sequence_length.")
            discount = read(data, keys.DISCOUNT, 1).unsqueeze(-1)
            return td_target(reward, next_value, terminated, discount)
        if self.td_lambda is None and self.n_step == 1:
            return td_target(reward, next_value, terminated, self.gamma)
        stop = self.stop(data)
        if self.td_lambda is not None:
            return lambda_returns(reward, next_value, terminated, stop, self.gamma, self.td_lambda)
        if (explored := data.get(keys.EXPLORED, None)) is not None:
            stop = stop | shift_back(explored).unsqueeze(-1)
        return n_step_returns(reward, next_value, terminated, stop, self.gamma, self.n_step)
