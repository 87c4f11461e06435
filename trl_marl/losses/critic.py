"""The critic loss of the off-policy actor-critic family."""

from collections.abc import Mapping
from typing import Literal

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from trl_marl import keys
from trl_marl.functional.masked import masked_mean
from trl_marl.functional.objectives import entropy_bonus, smoothed, squared_error
from trl_marl.losses.base import ReturnLoss, report, unique
from trl_marl.losses.temperature import Temperature
from trl_marl.modules.lists import ModuleList
from trl_marl.modules.policies import TeamPolicy, require_policy
from trl_marl.modules.q_critics import ActionCritic, require_action_critic
from trl_marl.modules.reading import ActionCodec, in_next, read, read_legal, zero_dead
from trl_marl.modules.targets import target_copy
from trl_marl.modules.weights import weight_copies


class NextActions(TensorDictModuleBase):
    """Writes the actions with which critics bootstrap, as ``("next", group, "encoded_action")``.

    Each is ``[..., n, action width]``: one-hots, or actions scaled to [-1, 1].

    Args:
        policy: of all groups, with off-policy heads.
        lagged: act with target copies of the actors; soft actor-critic uses the actors themselves.
        smoothing: deviation of TD3's noise on continuous actions, where the bounds are -1 and 1.
        smoothing_clip: the limit of that noise.
        discrete: whether a discrete action is a ``sample`` or the ``greedy`` one.
    """

    def __init__(
        self,
        policy: TeamPolicy,
        *,
        lagged: bool = True,
        smoothing: float = 0.0,
        smoothing_clip: float = 0.5,
        discrete: Literal["sample", "greedy"] = "sample",
    ) -> None:
        super().__init__()
        if not hasattr(policy, "policies"):
            policy = TeamPolicy([require_policy(policy, "NextActions")])
        self.policy, self.target = policy, target_copy(policy) if lagged else policy
        self.smoothing, self.smoothing_clip, self.discrete = smoothing, smoothing_clip, discrete
        history = [k for p in policy.policies.values() if p.recurrent for k in p.in_keys]
        self.in_keys = unique(history, map(in_next, policy.in_keys))
        self.out_keys = [(keys.NEXT, name, keys.ENCODED_ACTION) for name in policy.groups]

    @torch.no_grad()
    def forward(self, data: TensorDictBase) -> TensorDictBase:
        for name, policy in self.target.policies.items():
            head, outputs = policy.off_policy_head, policy.next_outputs(data)
            proposal = head.propose(outputs)
            if not head.continuous and self.discrete == "greedy":
                proposal[keys.ENCODED_ACTION] = head.codec.encode(head.best(outputs))
            if head.continuous and self.smoothing:
                action = proposal[keys.ENCODED_ACTION]
                noise = (torch.randn_like(action), self.smoothing, self.smoothing_clip)
                proposal[keys.ENCODED_ACTION] = smoothed(action, *noise)
            for key, value in proposal.items():
                data.set((keys.NEXT, name, key), value)
        return data


class CriticLoss(ReturnLoss):
    """``sum over twins of <(Q(s, a) - y)^2>``, ``y = R + discount (1 - term) min Q'(s', a')``.

    Reads ``[batch, time]`` steps with their ``"next"`` entries. Returns the scalars ``loss_critic``
    and ``q``, ``target``, ``[..., rows, 1]``, and ``td_error``, ``[..., rows, twins]``. Outside a
    learner, TorchRL's ``SoftUpdate`` or ``HardUpdate`` moves the target critic and actors.

    Args:
        critic: a ``QCritic``, ``MixedCritic``, ``TableCritic`` or ``KeyedCritic``.
        next_actions: chooses ``a'``.
        gamma: the discount.
        n_step: rewards per target within sequences. Transitions bring their own ``"discount"``.
        huber: where the squared error turns linear; None for never.
        temperatures: by group; each agent's own entropy joins its target, as in MASAC. A team's
            single value takes the mean over its agents.
        joint_temperature: instead, the sum of the team's entropies joins it, as in HASAC.
    """

    def __init__(
        self,
        critic: ActionCritic,
        next_actions: NextActions,
        *,
        gamma: float = 0.95,
        n_step: int = 1,
        huber: float | None = None,
        temperatures: Mapping[str, Temperature] | None = None,
        joint_temperature: Temperature | None = None,
    ) -> None:
        require_action_critic(critic, "CriticLoss")
        super().__init__(critic.roster, critic.groups, critic.payoff, gamma, n_step)
        self.critic, self.target_critic = critic, target_copy(critic)
        self.next_actions, self.huber = next_actions, huber
        # The actor losses own these, and save them.
        self.temperatures = dict(temperatures or {})
        self.joint_temperature = joint_temperature
        self.copies = 1 if critic.single else weight_copies(critic, self.group.size)
        self.codecs = ModuleList(ActionCodec(group) for group in self.roster.values())
        self._show_targets()
        self.out_keys = ["loss_critic", "q", "target", "td_error"]

    @property
    def in_keys(self) -> list[NestedKey]:
        actions = [self.key("action", group) for group in self.roster.values()]
        seen = [key for key in self.critic.in_keys if key[-1] != keys.ACTION]
        seen += [(group.name, keys.ALIVE) for group in self.roster.values() if group.has_alive]
        following = map(in_next, seen)
        return unique(
            actions,
            seen,
            following,
            self.next_actions.in_keys,
            self._return_keys(),
            self.extra_keys,
        )

    def target_pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        actors = self.next_actions
        lagged = [] if actors.target is actors.policy else [(actors.policy, actors.target)]
        return [(self.critic, self.target_critic), *lagged]

    def _log_prob(self, step: TensorDictBase, name: str) -> Tensor:
        group = self.roster[name]
        return zero_dead(read(step, (name, keys.LOG_PROB), group.size, 1), step, group)

    def _entropy_bonus(self, following: TensorDictBase) -> Tensor | float:
        if self.joint_temperature is not None:
            log_probs = torch.cat([self._log_prob(following, g.name) for g in self.paid], -2)
            return entropy_bonus(self.joint_temperature(), log_probs.sum(-2, keepdim=True))
        own = [
            entropy_bonus(self.temperatures[name](), self._log_prob(following, name))
            for name in self.groups
            if name in self.temperatures
        ]
        if not own:
            return 0.0
        return torch.cat(own, -2).mean(-2, keepdim=True) if self.critic.single else own[0]

    @torch.no_grad()
    def _target(self, data: TensorDictBase) -> Tensor:
        if data.get(self.next_actions.out_keys[0], None) is None:
            data = self.next_actions(data.copy())
        following = data.get(keys.NEXT)
        actions = {name: following.get((name, keys.ENCODED_ACTION)) for name in self.roster}
        value = self.target_critic.scorer(data, following=True)(actions, None)
        return self.returns(data, value.amin(-1, keepdim=True) + self._entropy_bonus(following))

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        taken = {c.group.name: c.stored(data, self.key("action", c.group)) for c in self.codecs}
        for name, group in self.roster.items():  # A critic's memory reads them by the usual name.
            if (key := self.key("action", group)) != (name, keys.ACTION):
                data = data.copy().set((name, keys.ACTION), data.get(key))
        target, value = self._target(data), self.critic.scorer(data)(taken, None)
        counted = self.counted(data, value.shape[-2])
        error = torch.where(counted, target - value, 0.0)
        loss = squared_error(error, self.huber).sum(-1, keepdim=True)
        return report(
            loss_critic=self.error_mean(loss, data, self.copies),
            q=masked_mean(value, counted),
            target=target,
            td_error=error,
        )

    def joint_temperature_loss(self, data: TensorDictBase) -> Tensor:
        """From the log-probabilities of the team's proposals, against their summed targets."""
        temperature, gaps = self.joint_temperature, []
        assert temperature is not None
        for group in self.paid:
            head = self.next_actions.policy[group.name].off_policy_head
            legal = read_legal(data, group)
            outputs = {} if legal is None else {keys.ACTION_MASK: legal}
            target = head.target_entropy(outputs, temperature.target_share(head.continuous))
            gaps.append(zero_dead(self._log_prob(data, group.name) + target, data, group))
        return temperature.loss(torch.cat(gaps, -2).sum(-2, keepdim=True), 0.0, self.valid(data))
