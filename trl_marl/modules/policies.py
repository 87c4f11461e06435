"""Policies: an actor and a head for one group, and one policy for all groups."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.envs.utils import ExplorationType, exploration_type
from torchrl.modules import recurrent_mode, set_recurrent_mode

from trl_marl import keys
from trl_marl.errors import UsageError, suggest
from trl_marl.modules.actors import Actor, Outputs
from trl_marl.modules.heads import HEADS, Head, OffPolicyHead
from trl_marl.modules.interop import JointDistribution
from trl_marl.modules.lists import ModuleList
from trl_marl.modules.mat import TransformerActor
from trl_marl.modules.normalisers import observers
from trl_marl.modules.reading import pick, read, read_legal
from trl_marl.modules.scripts import Script
from trl_marl.modules.weights import weight_copies
from trl_marl.team import Group

# The names under which stored policies know their actors.
_ACTORS: dict[str, Any] = {"plain": Actor, "transformer": TransformerActor, "script": Script}


class Policy(TensorDictModuleBase):
    """One group's actor and head. Explores under ``ExplorationType.RANDOM``, and only then.

    Reads the actor's keys and any ``(group, "action_mask")``, and writes ``(group, "action")``:
    ``[..., n]`` if discrete, else ``[..., n, components]``. An on-policy one also serves as the
    actor of TorchRL's ``ClipPPOLoss`` and its kin.

    Args:
        actor: an ``Actor``, or any TensorDict module that writes the head's ``reads`` under the
            group, each ``[..., n, width]``. One whose agents know each other's actions also has
            ``choose_in_turn``, as ``TransformerActor`` does.
        head: chooses ``(group, "action")`` from those.
        memory: the width of the memory of a recurrent actor of your own. Like ``Actor``, it reads
            ``"is_init"`` and ``(group, "memory")``, writes ``("next", group, "memory")``, and in
            TorchRL's recurrent mode unrolls over ``[batch, time]`` from the first step's memory.
    """

    def __init__(self, actor: TensorDictModuleBase, head: Head, memory: int = 0) -> None:
        super().__init__()
        self.actor, self.head, self.group, self.frozen = actor, head, head.group, False
        self.from_config = False  # True if `model` in a run's config describes the actor.
        name = self.group.name
        if missing := [(name, key) for key in head.reads if (name, key) not in actor.out_keys]:
            raise UsageError(
                f"{type(head).__name__} reads {missing}, but the actor writes {actor.out_keys}."
            )
        # Our actors, alone or inside the user's module, say what they carry from step to step.
        inner = [vars(part).get("carried", {}) for part in actor.modules()]
        self.carried: dict[str, int] = {k: width for each in inner for k, width in each.items()}
        self.carried |= {keys.MEMORY: memory} if memory and not self.recurrent else {}
        self.direct = getattr(actor, "computes_directly", False) is True
        self.chooses_in_turn = hasattr(type(actor), "choose_in_turn")
        self.mixes_agents = any(getattr(p, "mixes_agents", False) is True for p in actor.modules())
        following = [key for key in actor.out_keys if key[0] == keys.NEXT]
        if following != [(keys.NEXT, name, keys.MEMORY)] * self.recurrent:
            raise UsageError(
                f"Under 'next' an actor writes only {(keys.NEXT, name, keys.MEMORY)}, whose width "
                f"is Policy's `memory`. This one writes {following}, with memory={memory}."
            )
        self.copies = weight_copies(actor, self.group.size)
        self.in_keys = list(actor.in_keys)
        if self.group.has_action_mask and (name, keys.ACTION_MASK) not in self.in_keys:
            self.in_keys.append((name, keys.ACTION_MASK))
        self.out_keys: list = [(name, key) for key in head.writes]
        self.out_keys += [(keys.NEXT, name, key) for key in self.carried]

    @property
    def recurrent(self) -> bool:
        """Whether the actor has memory."""
        return keys.MEMORY in self.carried

    @property
    def is_scripted(self) -> bool:
        """Whether it has no network, and so nothing to train, transfer or export."""
        return keys.ACTION in self.head.reads

    @property
    def feature_size(self) -> int:
        """The width of the actor's last hidden layer; 0 if it does not show that layer."""
        return getattr(self.actor, "feature_size", 0) if self.direct else 0

    @property
    def off_policy_head(self) -> OffPolicyHead:
        """The head, which must be one that learns from replay."""
        if not self.head.off_policy:
            raise UsageError(
                f"{type(self.head).__name__} is for on-policy learning. Give '{self.group.name}' "
                "a DeterministicHead, SquashedGaussianHead, SoftmaxHead or GreedyHead."
            )
        return self.head  # type: ignore[return-value]

    @property
    def may_hold_separate_weights(self) -> bool:
        """Whether it counts as shared only for want of knowing whose each weight is."""
        known = self.direct and getattr(self.actor.network, "shares_every_weight", False)
        return self.copies < self.group.size and not known

    def describe_actor(self) -> dict[str, Any] | None:
        """Plain data from which to build the actor again; None for a recipe's own module."""
        return self.actor.describe() if self.direct else None

    @torch.no_grad()
    def observe(self, data: TensorDictBase) -> None:
        """Show newly collected steps to each part of the actor that has a normaliser."""
        parts = [] if self.frozen else observers(self.actor)
        if self.direct or (len(parts) == 1 and parts[0] is self.actor):
            for part in parts:
                part.observe(data)
        elif parts:
            # Earlier modules may change what such a part reads, so it observes as it is called.
            seen: list[tuple[Any, TensorDictBase]] = []
            with ExitStack() as hooks:
                for part in parts:
                    hook = part.register_forward_pre_hook(
                        lambda part, inputs: seen.append((part, inputs[0].copy()))
                    )
                    hooks.callback(hook.remove)
                self._own_outputs(data, unroll=False)
            for part, given in seen:
                part.observe(given)

    def outputs(
        self,
        data: TensorDictBase,
        agents: Tensor | None = None,
        unroll: bool = True,
        features: bool = False,
    ) -> Outputs:
        """The actor's outputs and the legal actions, for ``agents`` or for all.

        With ``features``, for all agents, they include the last hidden layer; see ``feature_size``.
        """
        if features:
            outputs = self.actor.compute_with_features(data, unroll)
        elif self.direct:
            outputs = self.actor.compute(data, agents, unroll)
        else:
            outputs = {key: pick(x, agents) for key, x in self._own_outputs(data, unroll).items()}
        if (legal := read_legal(data, self.group)) is not None:
            outputs[keys.ACTION_MASK] = pick(legal, agents)
        return outputs

    def _own_outputs(self, data: TensorDictBase, unroll: bool) -> Outputs:
        name, size, data = self.group.name, self.group.size, data.copy()
        if self.recurrent and unroll and data.get((name, keys.MEMORY), None) is None:
            shape = (*data.batch_size, size, self.carried[keys.MEMORY])
            blank = read(data, keys.IS_INIT, 1).new_zeros(shape, dtype=torch.float32)
            data.set((name, keys.MEMORY), blank)  # Replayed sequences start blank.
        with set_recurrent_mode(unroll):
            written, outputs = self.head.run(self.actor, data)
        if self.recurrent:
            following = (keys.NEXT, name, keys.MEMORY)
            outputs[keys.MEMORY] = read(written, following, size, self.carried[keys.MEMORY])
        return outputs

    def next_outputs(
        self, data: TensorDictBase, outputs: Outputs | None = None, features: bool = False
    ) -> Outputs:
        """The outputs for what each step led to, one step off the history in ``data``.

        This holds at a time limit too, where the following entry is another episode's.
        ``outputs`` saves unrolling again, if they are at hand.
        """
        following = data.get(keys.NEXT).copy()
        if self.carried:
            following.set(keys.IS_INIT, torch.zeros_like(read(data, keys.IS_INIT, 1)))
        if self.recurrent:
            memory = (outputs or self.outputs(data))[keys.MEMORY]
            following.set((self.group.name, keys.MEMORY), memory)
        return self.outputs(following, unroll=False, features=features)

    def act(self, data: TensorDictBase, explore: bool, action_only: bool = True) -> TensorDictBase:
        """Write the action. Exploring, or without ``action_only``, write all of ``out_keys``."""
        name = self.group.name

        def choose(outputs: Outputs) -> Outputs:
            if explore or not action_only:
                return self.head.explore(outputs) if explore else self.head.exploit(outputs)
            return {keys.ACTION: self.head.best(outputs)}

        if self.chooses_in_turn:
            outputs, chosen = {}, self.actor.choose_in_turn(data, choose)
        else:
            chosen = choose(outputs := self.outputs(data, unroll=bool(recurrent_mode())))
        if keys.PREVIOUS_ACTION in self.carried:
            outputs[keys.PREVIOUS_ACTION] = self.head.codec.encode(chosen[keys.ACTION])
        if self.group.action.kind == "discrete":
            chosen[keys.ACTION] = chosen[keys.ACTION].squeeze(-1)
        own = data.get(name)
        for key, value in chosen.items():
            own.set(key, value)
        for key in self.carried:
            data.set((keys.NEXT, name, key), outputs[key])
        return data

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        return self.act(data, exploration_type() == ExplorationType.RANDOM, action_only=False)

    @property
    def dist_sample_keys(self) -> list[NestedKey]:
        """With ``log_prob_keys``, what TorchRL's losses read by default."""
        return [(self.group.name, keys.ACTION)]

    @property
    def log_prob_keys(self) -> list[NestedKey]:
        return [(self.group.name, keys.LOG_PROB)]

    def get_dist(self, data: TensorDictBase) -> JointDistribution:
        """The distribution of each agent's action, for TorchRL's on-policy losses."""
        if self.head.off_policy:
            raise UsageError(
                f"{type(self.head).__name__} records no log-probability for TorchRL's losses. Use "
                "a CategoricalHead or GaussianHead, or our ActorLoss or QLoss."
            )
        outputs = self.outputs(data, unroll=bool(recurrent_mode()))
        ours = self.head.distribution(outputs)
        return JointDistribution(ours, self.group, data.get(self.group.name))


class TeamPolicy(TensorDictModuleBase):
    """The policies of all groups, as the one module that a collector or a rollout calls.

    ``policy[GROUP]`` is one group's ``Policy``. The keys are those of all its members.

    Args:
        policies: one for each group.
        explores: false always takes the best action, and records no log-probability.
    """

    def __init__(
        self, policies: Iterable[Policy] | Mapping[str, Policy], explores: bool = True
    ) -> None:
        super().__init__()
        members = list(policies.values() if isinstance(policies, Mapping) else policies)
        members = [require_policy(member, "TeamPolicy") for member in members]
        # A list, because a group's name need not be a valid attribute name.
        self.members = ModuleList(members)
        self.policies = {policy.group.name: policy for policy in members}
        self.groups = {name: policy.group for name, policy in self.policies.items()}
        self.explores = explores
        self.in_keys = list(dict.fromkeys(key for policy in members for key in policy.in_keys))
        self.out_keys = [key for policy in members for key in policy.out_keys]
        if not explores:
            records = (keys.LOG_PROB, keys.SAMPLE, keys.EXPLORED)
            self.out_keys = [key for key in self.out_keys if key[-1] not in records]

    def __getitem__(self, name: str) -> Policy:
        return self.policies[name]

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        explore = self.explores and exploration_type() == ExplorationType.RANDOM
        for policy in self.policies.values():
            policy.act(data, explore, action_only=not self.explores)
        return data

    def _only_member(self) -> Policy:
        if len(self.members) > 1:
            raise UsageError(
                f"TorchRL's losses train one group, and this policy has {list(self.groups)}. Give "
                "each loss policy[GROUP]."
            )
        return self.members[0]

    @property
    def dist_sample_keys(self) -> list[NestedKey]:
        return self._only_member().dist_sample_keys

    @property
    def log_prob_keys(self) -> list[NestedKey]:
        return self._only_member().log_prob_keys

    def get_dist(self, data: TensorDictBase) -> JointDistribution:
        """Its one group's distribution, for TorchRL's on-policy losses."""
        return self._only_member().get_dist(data)

    def deterministic(self) -> "TeamPolicy":
        """A view of the same weights that never explores."""
        return TeamPolicy(self.policies, explores=False)

    def freeze(self, names: Iterable[str]) -> None:
        """Keep these groups as they are: they act, but get no losses and no epsilon."""
        for name in names:
            if name not in self.groups:
                raise UsageError(f"frozen names no group '{name}'. {suggest(name, self.groups)}")
            self[name].frozen = True
        if not self.trained:
            raise UsageError("frozen names every group, which leaves nothing to train.")

    @property
    def trained(self) -> dict[str, Policy]:
        """The policies that are not frozen, by group."""
        return {name: policy for name, policy in self.policies.items() if not policy.frozen}

    def set_epsilon(self, epsilon: float) -> None:
        """Set how often off-policy heads take a uniform legal action."""
        for policy in self.policies.values():
            if policy.head.off_policy:
                policy.off_policy_head.epsilon.fill_(0.0 if policy.frozen else epsilon)

    def describe(self) -> list[dict[str, Any]] | None:
        """Plain data from which to build it again, or None if that takes a recipe's code."""
        names = {head: name for name, head in HEADS.items()}
        members = self.policies.values()
        if any(p.describe_actor() is None or type(p.head) not in names for p in members):
            return None
        return [
            {
                "group": policy.group.describe(),
                "actor": policy.describe_actor(),
                "head": {"name": names[type(policy.head)], **policy.head.settings()},
            }
            for policy in members
        ]

    @classmethod
    def from_description(cls, description: Iterable[Mapping[str, Any]]) -> "TeamPolicy":
        """An untrained policy. This imports any network of the user's that is named there."""
        policies = []
        for entry in description:
            group, head = Group.from_description(entry["group"]), dict(entry["head"])
            # The weights are about to be loaded; drawing them must not move the caller's stream.
            with torch.random.fork_rng(devices=[]):
                kind = _ACTORS[entry["actor"].get("kind", "plain")]
                actor = kind.from_description(group, entry["actor"])
            policies.append(Policy(actor, HEADS[head.pop("name")](group, **head)))
        return cls(policies)


def require_policy(policy: Any, user: str) -> Policy:
    """``policy`` if it is one group's policy; otherwise say how to make it one."""
    if hasattr(type(policy), "outputs"):
        return policy
    if hasattr(type(policy), "deterministic"):
        raise UsageError(f"{user} takes one group's policy. Give it policy[GROUP].")
    raise UsageError(
        f"{user} takes a modules.Policy, which knows the group's agents and masks, not a "
        f"{type(policy).__name__}. Wrap it as Policy(actor, HEAD(roster[GROUP])). On-policy, "
        "ProbabilisticHead keeps a ProbabilisticActor's own distribution; off-policy, use "
        "SquashedGaussianHead, DeterministicHead, SoftmaxHead or GreedyHead."
    )
