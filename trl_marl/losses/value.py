"""The critic loss of the on-policy family, and the advantages that its critic gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.modules import set_recurrent_mode

from trl_marl import keys
from trl_marl.errors import UsageError
from trl_marl.functional.masked import masked_mean, masked_moments, network_mean
from trl_marl.functional.objectives import value_loss
from trl_marl.functional.returns import constant_value, gae, n_step_returns
from trl_marl.losses.base import ReturnLoss, report, unique
from trl_marl.modules.critics import Payoff
from trl_marl.modules.normalisers import ValueNorm
from trl_marl.modules.popart import WithLastLayer, observe_and_preserve
from trl_marl.modules.reading import in_next, read
from trl_marl.modules.targets import target_copy
from trl_marl.modules.weights import weight_copies
from trl_marl.team import Roster


class ValueLoss(ReturnLoss):
    """Fits a state-value critic to GAE's returns. Call ``estimate`` once on each rollout first.

    ``estimate`` writes ``(group, "advantage")`` and ``(group, "value_target")``, ``[..., n, 1]``.
    The loss returns the scalars ``loss_critic`` and ``value``, and ``target`` and ``td_error``.

    Args:
        critic: a ``ValueCritic``, or any TensorDict module that writes ``(group, "state_value")``,
            ``[..., n, 1]``, for the groups that it serves.
        roster: the task's groups and teams.
        payoff: whose return it predicts; by default the critic's own ``payoff``, else ``agent``.
        gamma: the discount.
        gae_lambda: GAE's lambda.
        clip: how far the clipped loss lets a value move; None for the plain loss.
        huber: where the loss turns linear; None for never.
        normalise: the critic predicts returns standardised by their moving moments.
        memory: the shape, after the batch axes, of the memory of a recurrent critic of your own.
            It reads ``"is_init"`` and some KEY, and writes ``("next", KEY)``. In TorchRL's
            recurrent mode it unrolls over ``[batch, time]`` from the first step's memory.
        scale_free: with ``normalise``, learn alike whatever the rewards' size and offset. The
            deviation has no floor, and values start from the constant that fits the first rollout.
        popart: with ``normalise``, rewrite the critic's last layer as the moments move, so that
            its predictions stay. A critic without ``rescale`` gets such a layer.
        n_step: fit returns of so many rewards, in place of GAE's.
        tau: bootstrap from a target critic, which a learner moves by this share after each update.
            It must have no memory.
    """

    @dataclass
    class _AcceptedKeys:
        reward: NestedKey = keys.REWARD
        done: NestedKey = keys.DONE
        terminated: NestedKey = keys.TERMINATED
        value: NestedKey = keys.VALUE
        advantage: NestedKey = keys.ADVANTAGE
        value_target: NestedKey = keys.VALUE_TARGET

    def __init__(
        self,
        critic: TensorDictModuleBase,
        roster: Roster,
        *,
        payoff: Payoff | None = None,
        gamma: float = 0.95,
        gae_lambda: float = 0.9,
        clip: float | None = None,
        huber: float | None = None,
        normalise: bool = True,
        memory: Sequence[int] = (),
        scale_free: bool = False,
        popart: bool = False,
        n_step: int | None = None,
        tau: float | None = None,
    ) -> None:
        if not hasattr(critic, "out_keys"):
            raise UsageError(
                f"A critic must be a TensorDict module, not a {type(critic).__name__}. Wrap it, or "
                "use ValueCritic(..., architecture=Architecture(network=YourNetwork))."
            )
        groups = list(dict.fromkeys(key[0] for key in critic.out_keys if key[0] in roster))
        payoff = payoff or getattr(critic, "payoff", "agent")
        if not groups or (len(groups) > 1 and payoff == "agent"):
            raise UsageError(
                f"A critic writes (group, '{keys.VALUE}') for one of {list(roster)}, or for "
                f"several with payoff='team', but this one writes {critic.out_keys}."
            )
        carried = [key[1:] for key in critic.out_keys if key[0] == keys.NEXT]
        starts_blank = getattr(critic, "starts_blank", False)
        if len(carried) != (len(carried) if starts_blank else bool(memory)):
            raise UsageError(
                "Under 'next' a critic writes only its memory, whose shape after the batch axes is "
                f"ValueLoss's `memory`. This one writes {carried}, with memory={tuple(memory)}."
            )
        if tau is not None and carried:
            raise UsageError("A target critic keeps no memory. Set model.critic_memory=0.")
        if popart and not normalise:
            raise UsageError("PopArt follows a value normaliser. Give ValueLoss normalise=True.")
        super().__init__(roster, groups, payoff, gamma, n_step or 1)
        self.copies = weight_copies(critic, self.group.size)
        if popart and not getattr(critic, "output_rows", 0):
            critic = WithLastLayer(critic, self.copies)
        self.critic, self.clip, self.huber = critic, clip, huber
        self.gae_lambda = None if n_step else gae_lambda
        self.tau, self.target_critic = tau, None if tau is None else target_copy(critic)
        self.scale_free, self.popart = scale_free, popart
        rows, least_std = critic.output_rows if popart else 1, 1e-12 if scale_free else 0.1
        self.value_norm = ValueNorm(least_std=least_std, rows=rows) if normalise else None
        self.out_keys = ["loss_critic", "value", "target", "td_error"]
        self.recurrent, self.memory_shape = bool(carried), tuple(memory)
        self.memory_key = carried[0] if carried else ()
        # The critic does not run during collection, so its memory between rollouts lives here.
        self.memory: Tensor | None = None
        self.ended: Tensor | None = None  # The last rollout's last `done`, if it had no `is_init`.

    def get_extra_state(self) -> dict[str, Tensor | None]:
        return {"memory": self.memory} | ({} if self.ended is None else {"ended": self.ended})

    def set_extra_state(self, state: dict[str, Tensor | None]) -> None:
        self.memory, self.ended = state["memory"], state.get("ended")

    def _set_lambda(self, value: float | None) -> None:
        present = 0.95 if self.gae_lambda is None else self.gae_lambda
        self.gae_lambda = present if value is None else value

    def target_pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        return [] if self.target_critic is None else [(self.critic, self.target_critic)]

    @property
    def spans_rollouts(self) -> bool:
        """Whether ``estimate`` keeps something of one rollout for the next."""
        return self.recurrent

    @property
    def in_keys(self) -> list[NestedKey]:
        own = [self.key("value_target"), (self.group.name, keys.OLD_VALUE)]
        return unique(self.critic.in_keys, own, self._alive_keys(), self.extra_keys)

    def value_in(self, written: TensorDictBase) -> Tensor:
        """What is fitted, ``[..., n, width]``, from a step that the critic has written to."""
        return read(written, self.key("value"), self.group.size, 1)

    def following(self, batch: TensorDictBase) -> TensorDictBase:
        """What each step led to, for the critic."""
        return batch.get(keys.NEXT).copy()

    def advantages(self, batch: TensorDictBase, written: TensorDictBase, error: Tensor) -> Tensor:
        """From the steps that the critic has ``written`` to, and each target less its value."""
        return error

    def _written(
        self, data: TensorDictBase, unroll: bool = True, critic: Any = None
    ) -> TensorDictBase:
        with set_recurrent_mode(unroll):
            return (self.critic if critic is None else critic)(data.copy())

    def _starts(self, batch: TensorDictBase) -> Tensor:
        """``is_init``. An actor without memory has none collected, so it follows from ``done``."""
        if batch.get(keys.IS_INIT, None) is None:
            done = read(batch, in_next(self.tensor_keys.done), 1)
            first = torch.ones_like(done[:, :1])
            if self.ended is not None and len(self.ended) == len(done):
                first = self.ended.to(done.device)
            batch.set(keys.IS_INIT, torch.cat([first, done[:, :-1]], 1))
            self.ended = done[:, -1:].clone()
        return read(batch, keys.IS_INIT, 1)

    def _predict_rollout(self, batch: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        """Each step, and what it led to, with what the critic writes there."""
        following = self.following(batch)
        if not self.recurrent:
            return self._written(batch), self._written(following, critic=self.target_critic)
        key, is_init = self.memory_key, self._starts(batch)
        batch.pop(key, None)
        start = None
        if self.memory is not None and len(self.memory) == len(batch):
            start = self.memory.to(is_init.device)
        elif self.memory_shape:
            start = torch.zeros(len(batch), 1, *self.memory_shape, device=is_init.device)
        if start is not None:
            batch.set(key, start.expand(*batch.shape, *start.shape[2:]))
        written = self._written(batch)
        after = written.get((keys.NEXT, *key))
        start = torch.zeros_like(after[:, :1]) if start is None else start
        batch.set(key, torch.cat([start, after[:, :-1]], 1))
        self.memory = after[:, -1:].clone()
        following.update({key: after, keys.IS_INIT: torch.zeros_like(is_init)})
        return written, self._written(following, unroll=False)

    @torch.no_grad()
    def estimate(self, batch: TensorDictBase) -> TensorDictBase:
        """Write ``advantage`` and ``value_target``, in reward units, into the rollout."""
        written, following = self._predict_rollout(batch)
        predicted, next_value = self.value_in(written), self.value_in(following)
        value, counted = predicted, self.counted(batch, self.group.size)
        reward, ends = self.reward(batch), (self.terminated(batch), self.stop(batch))
        if (norm := self.value_norm) is not None:
            value, next_value = map(norm.denormalise, (predicted, next_value))
            if self.scale_free:
                seen = (x.to(value.dtype).expand(counted.shape) for x in (reward, ends[0]))
                mean, ending = (masked_moments(x, counted)[0] for x in seen)
                start = constant_value(mean, ending, self.gamma)
                value, next_value = (start.where(norm.is_blank, x) for x in (value, next_value))
        if self.gae_lambda is None:
            error = n_step_returns(reward, next_value, *ends, self.gamma, self.n_step) - value
        else:
            error = gae(reward, value, next_value, *ends, self.gamma, self.gae_lambda)
        target, advantage = error + value, self.advantages(batch, written, error)
        if norm is not None and self.popart:
            critics = (x for x in (self.critic, self.target_critic) if x is not None)
            scale, shift = observe_and_preserve(norm, target, counted, critics, self.scale_free)
            predicted = scale * predicted + shift
        elif norm is not None:
            norm.observe(target, counted)
        batch.set((self.group.name, keys.OLD_VALUE), predicted)
        batch.set(self.key("value_target"), target)
        batch.set(self.key("advantage"), advantage)
        for group in self.members[1:]:
            shared = advantage[..., :1, :].expand(*batch.shape, group.size, 1)
            batch.set(self.key("advantage", group), shared)
        return batch

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        value = self.value_in(self._written(data))
        old_value = read(data, (self.group.name, keys.OLD_VALUE), *value.shape[-2:])
        target = read(data, self.key("value_target"), *value.shape[-2:])
        norm, counted = self.value_norm, self.counted(data, self.group.size)
        scaled_target = target if norm is None else norm.normalise(target)
        loss = value_loss(value, old_value, scaled_target, self.clip, self.huber)
        value = value.detach() if norm is None else norm.denormalise(value.detach())
        return report(
            loss_critic=network_mean(loss, counted, self.copies),
            value=masked_mean(value, counted),
            target=target,
            td_error=target - value,
        )
