"""A trained policy for a plain loop: per-agent NumPy dicts in and out, its memory inside."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from trl_marl import keys
from trl_marl.envs.external.codec import ActionFormat, Codec, Fault, Leaf
from trl_marl.errors import UsageError, suggest
from trl_marl.modules import TeamPolicy
from trl_marl.modules.reading import observation_fields
from trl_marl.run.plain_actor import plain_actors
from trl_marl.team import Group


class NumpyPolicy:
    """Plays one episode at a time. Call ``reset`` before each.

    Args:
        policy: the policy of all groups; it acts deterministically.
        codecs: for the groups of an external env, how that env writes observations and actions.
        others: the task's agents outside ``policy``. Like scripted ones, they get no action.
    """

    def __init__(
        self,
        policy: TeamPolicy,
        codecs: Mapping[str, Codec] | None = None,
        others: Iterable[str] = (),
    ) -> None:
        self._actors = plain_actors(policy)
        self._codecs = {name: plain_codec(group) for name, group in policy.groups.items()}
        self._codecs |= codecs or {}
        self.possible_agents = [agent for x in self._actors.values() for agent in x.group.agents]
        scripted = (x.group for x in policy.policies.values() if x.is_scripted)
        self._others = {*others, *(agent for group in scripted for agent in group.agents)}
        self.reset()

    def reset(self) -> None:
        """Forget the episode so far."""
        self._inputs = {name: actor.blank_inputs(1) for name, actor in self._actors.items()}
        self._acted: set[str] = set()

    @torch.no_grad()
    def __call__(
        self,
        observations: Mapping[Any, Any],
        infos: Mapping[Any, Any] | None = None,
        agents: Iterable[Any] | None = None,
    ) -> dict[Any, Any]:
        """Take one step, and return each agent's action in the form that its env takes.

        Args:
            observations: by agent, as the env gave them.
            infos: by agent; needed if the env gives its ``action_mask`` there.
            agents: those that act now (PettingZoo's ``env.agents``); by default all observed.
        """
        acting = {str(agent): agent for agent in (observations if agents is None else agents)}
        acting = {name: agent for name, agent in acting.items() if name not in self._others}
        seen = {str(agent): value for agent, value in observations.items()}
        notes = {str(agent): value for agent, value in (infos or {}).items()}
        for agent in acting:
            if agent not in self.possible_agents:
                advice = suggest(agent, self.possible_agents)
                raise UsageError(f"The policy has no agent '{agent}'. {advice}")
            if agent not in seen:
                raise UsageError(f"Agent '{agent}' is to act, but has no observation.")
        try:
            inputs = {name: self._encode(name, seen, notes, acting) for name in self._actors}
        except Fault as fault:
            raise UsageError(f"The policy cannot act: {fault}.") from None

        actions = {}
        for name, actor in self._actors.items():
            own_inputs = [inputs[name][key] for key in actor.widths]
            of_others = [inputs[group.name][key] for group, key in actor.of_others.values()]
            action, *carried = actor(*own_inputs, *of_others)
            inputs[name][keys.ACTION] = action
            self._inputs[name] |= dict(zip(actor.carried, carried, strict=True))
            for agent, own in zip(actor.group.agents, action[0].numpy(force=True), strict=True):
                if agent in acting:
                    actions[acting[agent]] = self._codecs[name].action.decode(own)
        self._acted = set(acting)
        return actions

    def _encode(
        self,
        name: str,
        seen: Mapping[str, Any],
        notes: Mapping[str, Any],
        acting: Mapping[str, Any],
    ) -> dict[str, torch.Tensor]:
        """As in training, an agent that is away observes zeros, and its memory runs on."""
        group, codec = self._actors[name].group, self._codecs[name]
        observation = np.zeros((group.size, group.observation_size), np.float32)
        legal = np.ones((group.size, group.action.width), bool)
        for i, agent in enumerate(group.agents):
            if agent not in acting and (agent not in self._acted or seen.get(agent) is None):
                continue
            codec.write_observation(agent, seen[agent], observation[i])
            if not np.isfinite(observation[i]).all():
                raise Fault(agent, keys.OBSERVATION, "is not finite")
            if group.has_action_mask and agent in acting:
                legal[i] = _legal_actions(agent, codec, seen[agent], notes.get(agent))
        inputs = dict(self._inputs[name])
        alive = np.array([[agent in acting] for agent in group.agents])
        given = {keys.OBSERVATION: observation, keys.ACTION_MASK: legal, keys.ALIVE: alive}
        device = inputs[keys.OBSERVATION].device
        return inputs | {key: torch.from_numpy(x)[None].to(device) for key, x in given.items()}


def _legal_actions(agent: str, codec: Codec, observation: Any, info: Any) -> np.ndarray | bool:
    mask = codec.read_mask(agent, observation, info)
    if mask is None and info is None:
        raise Fault(agent, keys.ACTION_MASK, "is not in its observation, so pass its info too")
    if mask is None:
        return True
    if not all(part.any() for part in np.split(mask, np.cumsum(codec.action.choices)[:-1])):
        problem = "leaves no legal action; if the agent has left, pass agents=env.agents"
        raise Fault(agent, keys.ACTION_MASK, problem)
    return mask


def plain_codec(group: Group) -> Codec:
    """For an env whose observations and actions are one agent's rows of our own tensors."""
    leaves = [Leaf(name, tuple(name.split(".")), shape) for name, shape in group.observation_fields]
    space, shape = group.action, observation_fields(group)[0][1]
    action = ActionFormat(
        kind=space.kind,
        shape=() if space.kind == "discrete" else (space.components,),
        dtype="float32" if space.continuous else "int64",
        choices=space.choices,
        start=(0,) * len(space.choices),
        low=space.low,
        high=space.high,
    )
    return Codec(tuple(leaves or [Leaf("", (), shape)]), action)
