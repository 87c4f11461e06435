"""Mixers, which turn a team's utilities into its value, for all time steps at once.

A mixer is any TensorDict module that writes ``"team_value"``, ``[..., 1]``, from some of:

- ``"utilities"``, ``[..., U, 1]``: one per agent and action component; zero for the dead;
- ``"mixer_state"``, ``[..., S]``;
- ``"best_utilities"``, ``[..., U, 1]``: those of the best legal actions;
- ``"joint_action"``, ``[..., W]``: the team's encoded actions, side by side.

If it has a module ``state_encoder``, from steps to ``[..., 1, S]``, that gives its state, and is
trained and lagged with it.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from trl_marl import keys
from trl_marl.modules.reading import read


def relu_network(inputs: int, hidden: Sequence[int], outputs: int) -> nn.Module:
    pairs = pairwise([inputs, *hidden, outputs])
    *layers, _ = (layer for pair in pairs for layer in (nn.Linear(*pair), nn.ReLU()))
    return nn.Sequential(*layers) if hidden else layers[0]


def _hypernetwork(inputs: int, hidden: int | None, outputs: int) -> nn.Module:
    return relu_network(inputs, [hidden] if hidden else [], outputs)


class SumMixer(TensorDictModuleBase):
    """VDN (Sunehag et al. 2018): the sum of the utilities.

    Reads ``"utilities"``, ``[..., U, 1]``, and writes ``"team_value"``, ``[..., 1]``.
    """

    def __init__(self) -> None:
        super().__init__()
        self.in_keys, self.out_keys = [keys.UTILITIES], [keys.TEAM_VALUE]

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        return data.set(keys.TEAM_VALUE, data.get(keys.UTILITIES).sum(-2))


class QMixer(TensorDictModuleBase):
    """QMIX (Rashid et al. 2018): ``|w2(s)| . elu(|W1(s)| q + b1(s)) + b2(s)``.

    Reads ``"utilities"``, ``[..., U, 1]``, and ``"mixer_state"``, ``[..., S]``, and writes
    ``"team_value"``, ``[..., 1]``.

    Args:
        utilities: U, the team's agents times their action components.
        state_size: S.
        width: of the mixing layer.
        hypernetwork: width of the hidden layer that makes ``W1`` and ``w2``; None for linear maps.
        monotone: False drops the absolute values, which FACMAC allows and Q-learning does not.
    """

    def __init__(
        self,
        utilities: int,
        state_size: int,
        width: int = 32,
        hypernetwork: int | None = 64,
        monotone: bool = True,
    ) -> None:
        super().__init__()
        self.in_keys, self.out_keys = [keys.UTILITIES, keys.MIXER_STATE], [keys.TEAM_VALUE]
        self.utilities, self.state_size, self.monotone = utilities, state_size, monotone
        self.first_weight = _hypernetwork(state_size, hypernetwork, utilities * width)
        self.first_bias = nn.Linear(state_size, width)
        self.second_weight = _hypernetwork(state_size, hypernetwork, width)
        self.second_bias = _hypernetwork(state_size, hypernetwork or width, 1)

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        state = read(data, keys.MIXER_STATE, self.state_size)
        first = self.first_weight(state).unflatten(-1, (self.utilities, -1))
        second = self.second_weight(state)
        if self.monotone:
            first, second = first.abs(), second.abs()
        weighted = (read(data, keys.UTILITIES, self.utilities, 1) * first).sum(-2)
        hidden = nn.functional.elu(weighted + self.first_bias(state))
        value = (hidden * second).sum(-1, keepdim=True) + self.second_bias(state)
        return data.set(keys.TEAM_VALUE, value)


class QPlexMixer(TensorDictModuleBase):
    """QPLEX (Wang et al. 2021): ``sum(w q) + b + sum((lambda - 1) A)``, ``A = w (q - max q)``.

    ``w(s)`` and ``lambda(s, a)`` are positive, so greedy agents still find the joint maximum. Reads
    ``"utilities"`` and ``"best_utilities"``, ``[..., U, 1]``, ``"mixer_state"``, ``[..., S]``, and
    ``"joint_action"``, ``[..., W]``, and writes ``"team_value"``, ``[..., 1]``.

    Args:
        utilities: U, the team's agents times their action components.
        state_size: S.
        action_size: W, the width of the team's one-hot actions side by side.
        hypernetwork: width of each network's hidden layer; None for linear maps.
        heads: the gates that add up to ``lambda``.
    """

    def __init__(
        self,
        utilities: int,
        state_size: int,
        action_size: int,
        hypernetwork: int | None = 64,
        heads: int = 4,
    ) -> None:
        super().__init__()
        self.in_keys = [keys.UTILITIES, keys.MIXER_STATE, keys.BEST_UTILITIES, keys.JOINT_ACTION]
        self.out_keys = [keys.TEAM_VALUE]
        self.utilities, self.state_size, self.action_size = utilities, state_size, action_size
        self.weight = _hypernetwork(state_size, hypernetwork, utilities)
        self.bias = _hypernetwork(state_size, hypernetwork, 1)
        self.head_scale = _hypernetwork(state_size, hypernetwork, heads)
        self.state_gate = _hypernetwork(state_size, hypernetwork, heads * utilities)
        self.action_gate = _hypernetwork(state_size + action_size, hypernetwork, heads * utilities)

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        state = read(data, keys.MIXER_STATE, self.state_size)
        action = read(data, keys.JOINT_ACTION, self.action_size)
        chosen = read(data, keys.UTILITIES, self.utilities, 1).squeeze(-1)
        best = read(data, keys.BEST_UTILITIES, self.utilities, 1).squeeze(-1)
        # Bounded: with |w|, non-monotonic payoffs drive it to zero, where no agent learns, or away.
        weight = self.weight(state).sigmoid() + 0.5
        gates = self.state_gate(state).sigmoid()
        gates = gates * self.action_gate(torch.cat([state, action], -1)).sigmoid()
        scales = self.head_scale(state).abs().unsqueeze(-2) + 1e-10
        importance = (gates.unflatten(-1, (self.utilities, -1)) * scales).sum(-1)
        advantage = (weight * (chosen - best)).detach()
        value = (weight * chosen + (importance - 1) * advantage).sum(-1, keepdim=True)
        return data.set(keys.TEAM_VALUE, value + self.bias(state))


class FreeMixer(TensorDictModuleBase):
    """Weighted QMIX's ``Q* = MLP([s, utilities]) + V(s)``, whose weights may have any sign.

    Reads ``"utilities"``, ``[..., U, 1]``, and ``"mixer_state"``, ``[..., S]``, and writes
    ``"team_value"``, ``[..., 1]``.

    Args:
        utilities: U, the team's agents times their action components.
        state_size: S.
        hidden: the widths of the MLP's layers; V has one layer, like the first of them.
    """

    def __init__(
        self, utilities: int, state_size: int, hidden: Sequence[int] = (256, 256, 256)
    ) -> None:
        super().__init__()
        self.in_keys, self.out_keys = [keys.UTILITIES, keys.MIXER_STATE], [keys.TEAM_VALUE]
        self.utilities, self.state_size = utilities, state_size
        self.advantage = relu_network(state_size + utilities, hidden, 1)
        self.value = relu_network(state_size, hidden[:1], 1)

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        state = read(data, keys.MIXER_STATE, self.state_size)
        utilities = read(data, keys.UTILITIES, self.utilities, 1).squeeze(-1)
        value = self.advantage(torch.cat([state, utilities], -1)) + self.value(state)
        return data.set(keys.TEAM_VALUE, value)


class JointValue(nn.Module):
    """QTRAN's ``Q_jt(s, a) = MLP([s, sum_i phi([h_i, a_i])])``, with one ``phi`` for each group.

    Args:
        inputs: for each group, the width of an agent's features and one-hot action together.
        state_size: S.
        hidden: the widths of the MLP's layers.
    """

    state_encoder: nn.Module | None  # as a mixer's

    def __init__(
        self, inputs: Sequence[int], state_size: int, hidden: Sequence[int] = (64, 64)
    ) -> None:
        super().__init__()
        self.state_size, self.hidden = state_size, tuple(hidden)
        self.encoders = nn.ModuleList(relu_network(x, [x], max(inputs)) for x in inputs)
        self.network = relu_network(state_size + max(inputs), hidden, 1)

    def forward(self, state: Tensor, agents: Sequence[Tensor], alive: Sequence[Tensor]) -> Tensor:
        """``[..., 1, 1]`` from ``[..., 1, S]``, and each group's ``[..., n, input]`` and mask."""
        rows = zip(self.encoders, agents, alive, strict=True)
        encoded = torch.cat([torch.where(acts, phi(x), 0.0) for phi, x, acts in rows], -2)
        return self.network(torch.cat([state, encoded.sum(-2, keepdim=True)], -1))


def mixer_state(mixer: nn.Module, view: nn.Module, step: TensorDictBase) -> Tensor:
    """``[..., 1, S]``: what the mixer's own ``state_encoder`` makes of a step, else the view."""
    encoder = getattr(mixer, "state_encoder", None)
    return (view if encoder is None else encoder)(step)


def mix(mixer: TensorDictModuleBase, inputs: dict[str, Tensor]) -> Tensor:
    """Run any mixer on tensors by key, and check its result: ``[..., 1]``."""
    data = TensorDict(inputs, inputs[keys.UTILITIES].shape[:-2])
    return read(mixer(data), keys.TEAM_VALUE, 1)
