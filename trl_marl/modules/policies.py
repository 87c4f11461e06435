"""Policies: an actor and a head for one group, and one policy for all groups."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.data import Composite, Unbounded
from torchrl.envs import Compose, EnvBase, InitTracker, TensorDictPrimer, TransformedEnv
from torchrl.envs.utils import ExplorationType, exploration_type
from torchrl.modules import recurrent_mode, set_recurrent_mode

from trl_marl import keys
from trl_marl.errors import UsageError, suggest
from trl_marl.modules.actors import Actor, Outputs
from trl_marl.modules.heads import HEADS, Head, OffPolicyHead
from trl_marl.modules.lists import ModuleList
from trl_marl.modules.networks import Architecture, weight_copies
from trl_marl.modules.reading import pick, read, read_legal
from trl_marl.team import Group


class Policy(TensorDictModuleBase):
    """One group's actor and head. Explores under ``ExplorationType.RANDOM``, and only then.

    Args:
        actor: an ``Actor``, or any TensorDict module that writes the head's ``reads`` under the
            group, each ``[..., n, width]``.
        head: chooses ``(group, "action")`` from those.
        memory: the width of the memory of a recurrent actor of your own. Like ``Actor``, it reads
            ``"is_init"`` and ``(group, "memory")``, writes ``("next", group, "memory")``, and in
            TorchRL's recurrent mode unrolls over ``[batch, time]`` from the first step's memory.
    """

    def __init__(self, actor: TensorDictModuleBase, head: Head, memory: int = 0) -> None:
        super().__init__()
        self.actor, self.head, self.group, self.frozen = actor, head, head.group, False
        name = self.group.name
        if missing := [(name, key) for key in head.reads if (name, key) not in actor.out_keys]:
            raise UsageError(
                f"{type(head).__name__} reads {missing}, but the actor writes {actor.out_keys}."
            )
        own = {keys.MEMORY: memory} if memory else {}
        self.carried: dict[str, int] = actor.carried if isinstance(actor, Actor) else own
        following = [key for key in actor.out_keys if key[0] == keys.NEXT]
        if following != [(keys.NEXT, name, keys.MEMORY)] * self.recurrent:
            raise UsageError(
                f"Under 'next' an actor writes only {(keys.NEXT, name, keys.MEMORY)}, whose width "
                f"is Policy's `memory`. This one writes {following}, with memory={memory}."
            )
        self.copies = weight_copies(actor, self.group.size)
        self.in_keys = list(actor.in_keys)
        if self.group.has_action_mask:
            self.in_keys.append((name, keys.ACTION_MASK))
        self.out_keys: list = [(name, key) for key in head.writes]
        self.out_keys += [(keys.NEXT, name, key) for key in self.carried]

    @property
    def recurrent(self) -> bool:
        return keys.MEMORY in self.carried

    @property
    def off_policy_head(self) -> OffPolicyHead:
        if not isinstance(self.head, OffPolicyHead):
            raise UsageError(
                f"{type(self.head).__name__} is for on-policy learning. Give '{self.group.name}' "
                "a DeterministicHead, SquashedGaussianHead, SoftmaxHead or GreedyHead."
            )
        return self.head

    def outputs(
        self, data: TensorDictBase, agents: Tensor | None = None, unroll: bool = True
    ) -> Outputs:
        """The actor's outputs and the legal actions, for ``agents`` or for all."""
        if isinstance(self.actor, Actor):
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
            written = self.actor(data)
        width = self.group.action.width
        outputs = {key: read(written, (name, key), size, width) for key in self.head.reads}
        for key, width in self.carried.items():
            outputs[key] = read(written, (keys.NEXT, name, key), size, width)
        return outputs

    def next_outputs(self, data: TensorDictBase, outputs: Outputs | None = None) -> Outputs:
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
        return self.outputs(following, unroll=False)

    def act(self, data: TensorDictBase, explore: bool, action_only: bool = True) -> TensorDictBase:
        """Write the action. Exploring, or without ``action_only``, write all of ``out_keys``."""
        name = self.group.name
        outputs = self.outputs(data, unroll=bool(recurrent_mode()))
        if explore or not action_only:
            chosen = self.head.explore(outputs) if explore else self.head.exploit(outputs)
        else:
            chosen = {keys.ACTION: self.head.best(outputs)}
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


class TeamPolicy(TensorDictModuleBase):
    """The policies of all groups, as the one module that a collector or a rollout calls."""

    def __init__(
        self, policies: Iterable[Policy] | Mapping[str, Policy], explores: bool = True
    ) -> None:
        super().__init__()
        members = list(policies.values() if isinstance(policies, Mapping) else policies)
        # A list, because a group's name need not be a valid attribute name.
        self.members = ModuleList(members)
        self.policies = {policy.group.name: policy for policy in members}
        self.groups = {name: policy.group for name, policy in self.policies.items()}
        self.explores = explores
        self.in_keys = list(dict.fromkeys(key for policy in members for key in policy.in_keys))
        self.out_keys = [key for policy in members for key in policy.out_keys]
        if not explores:
            records = (keys.LOG_PROB, keys.SAMPLE)
            self.out_keys = [key for key in self.out_keys if key[-1] not in records]

    def __getitem__(self, name: str) -> Policy:
        return self.policies[name]

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        explore = self.explores and exploration_type() == ExplorationType.RANDOM
        for policy in self.policies.values():
            policy.act(data, explore, action_only=not self.explores)
        return data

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
        return {name: policy for name, policy in self.policies.items() if not policy.frozen}

    def set_epsilon(self, epsilon: float) -> None:
        """Set how often off-policy heads take a uniform legal action."""
        for policy in self.policies.values():
            if isinstance(policy.head, OffPolicyHead):
                policy.head.epsilon.fill_(0.0 if policy.frozen else epsilon)

    def describe(self) -> list[dict[str, Any]] | None:
        """Plain data from which to build it again, or None if it holds a user's own module."""
        names = {head: name for name, head in HEADS.items()}
        members = self.policies.values()
        if any(type(p.actor) is not Actor or type(p.head) not in names for p in members):
            return None
        return [
            {
                "group": policy.group.describe(),
                "actor": policy.actor.describe(),
                "head": {"name": names[type(policy.head)], **policy.head.settings()},
            }
            for policy in members
        ]

    @classmethod
    def from_description(cls, description: Iterable[Mapping[str, Any]]) -> "TeamPolicy":
        policies = []
        for entry in description:
            group, head = Group.from_description(entry["group"]), dict(entry["head"])
            # The weights are about to be loaded; drawing them must not move the caller's stream.
            with torch.random.fork_rng(devices=[]):
                architecture = Architecture(**entry["actor"]["architecture"])
                actor = Actor(group, entry["actor"]["output"], architecture)
            policies.append(Policy(actor, HEADS[head.pop("name")](group, **head)))
        return cls(policies)


def prepare_env(env: EnvBase, policy: TeamPolicy) -> EnvBase:
    """The env with what the policy needs: ``is_init``, and blank memory and previous actions."""
    spec = env.full_observation_spec
    primers = Composite(shape=env.batch_size, device=env.device)
    for name, member in policy.policies.items():
        shape = (*env.batch_size, member.group.size)
        needed = {
            key: Unbounded((*shape, size), device=env.device)
            for key, size in member.carried.items()
            if (name, key) not in spec.keys(True)
        }
        if needed:
            primers[name] = Composite(needed, shape=spec[name].shape, device=env.device)
    transforms = [] if primers.is_empty() else [TensorDictPrimer(primers, expand_specs=False)]
    if keys.IS_INIT in policy.in_keys and keys.IS_INIT not in spec.keys():  # noqa: SIM118
        transforms.append(InitTracker())
    return TransformedEnv(env, Compose(*transforms)) if transforms else env
