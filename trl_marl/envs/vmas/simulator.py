"""One VMAS environment, on its own random stream, that speaks in groups."""

import copy
import inspect
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trl_marl import keys
from trl_marl.envs.vmas.groups import find_groups, observation_leaves
from trl_marl.envs.vmas.randomness import RandomStream
from trl_marl.envs.vmas.scenarios import ScenarioFile
from trl_marl.errors import RunError
from trl_marl.team import ActionKind

#: Tensors by nested key, such as ``("agents", "observation")`` or ``("done",)``.
Leaves = dict[tuple[str, ...], Tensor]

ACTION_CHECKS = ("_set_action", "_check_discrete_action")  # where VMAS asserts on actions
BAD_ACTION = "An action is NaN or outside the range of the env's action spec."


@dataclass(frozen=True)
class Blueprint:
    """All that defines a simulator, except for its number of envs."""

    file: ScenarioFile
    kwargs: Mapping[str, Any]
    actions: ActionKind
    max_steps: int | None
    device: torch.device
    seed: int


class Simulator:
    """VMAS's ``Environment``, called beneath the wrapper that gives all of them one stream."""

    def __init__(self, blueprint: Blueprint, num_envs: int) -> None:
        from vmas.simulator.environment import Environment

        self.blueprint, self.num_envs = blueprint, num_envs
        self.stream = RandomStream(blueprint.seed, blueprint.device)
        self.env = env = Environment.__new__(Environment)
        build = Environment.__init__.__wrapped__
        file, reserved = blueprint.file, [*inspect.signature(build).parameters, "batch_dim"]
        # VMAS's own seeding would also reseed every GPU of the process.
        env._seed = self.stream.seed_active
        with (
            self.stream.active(),
            file.blamed("cannot be built"),
            file.checking(blueprint.kwargs, reserved),
        ):
            build(
                env,
                file.instantiate(),
                num_envs=num_envs,
                device=blueprint.device,
                seed=blueprint.seed,
                max_steps=blueprint.max_steps,
                continuous_actions=blueprint.actions == "continuous",
                multidiscrete_actions=blueprint.actions == "multidiscrete",
                terminated_truncated=True,
                **copy.deepcopy(dict(blueprint.kwargs)),
            )
        del env._seed
        self.world = env.world
        shapes = [_example(space, num_envs) for space in env.observation_space.spaces]
        self.groups = find_groups(env, shapes, blueprint.actions)
        index = {agent.name: i for i, agent in enumerate(env.agents)}
        self._members = {group.name: [index[a] for a in group.agents] for group in self.groups}
        # They are not simulator state, and each holds a random generator of its own.
        del env.action_space, env.observation_space

    def step(self, actions: Mapping[str, Tensor]) -> Leaves:
        """Each group's observations and rewards, and the three done flags."""
        per_agent: list[Any] = [None] * len(self.env.agents)
        for name, members in self._members.items():
            for i, action in zip(members, actions[name].unbind(1), strict=True):
                per_agent[i] = action.reshape(self.num_envs, -1)
        with self.stream.active(), torch.no_grad():
            try:
                results = type(self.env).step.__wrapped__(self.env, per_agent)
            except AssertionError as error:
                if traceback.extract_tb(error.__traceback__)[-1].name in ACTION_CHECKS:
                    raise RunError(BAD_ACTION) from error
                raise
        observations, rewards, terminated, truncated, _ = results
        leaves = self._grouped(observations)
        for name, members in self._members.items():
            columns = [rewards[i].reshape(self.num_envs, 1) for i in members]
            leaves[name, keys.REWARD] = torch.stack(columns, 1).float()
        leaves[keys.TERMINATED,] = terminated = terminated.reshape(self.num_envs, 1).bool()
        leaves[keys.TRUNCATED,] = truncated = truncated.reshape(self.num_envs, 1).bool()
        leaves[keys.DONE,] = terminated | truncated
        return leaves

    def reset(
        self,
        indices: Sequence[int] | None = None,
        observe: Callable[["Simulator"], Leaves] | None = None,
    ) -> Leaves:
        """VMAS's own reset of the whole batch, or of some envs in turn; all envs' observations."""
        with self.stream.active(), torch.no_grad():
            if indices is None:
                self.env._reset(return_observations=False)
            for index in indices or ():
                self.env._reset_at(index, return_observations=False)
        return (observe or Simulator.observe)(self)

    def observe(self) -> Leaves:
        with self.stream.active(), torch.no_grad():
            return self._grouped([self.env.scenario.observation(a) for a in self.env.agents])

    def random_actions(self, generator: torch.Generator) -> dict[str, Tensor]:
        """Uniform actions, from a CPU generator."""
        actions = {}
        for group in self.groups:
            space = group.action
            draw = torch.rand(self.num_envs, group.size, space.components, generator=generator)
            if space.continuous:
                low, high = torch.tensor(space.low), torch.tensor(space.high)
                draw = torch.lerp(low, high, draw).nan_to_num(0.0).clamp(low, high)
            else:
                draw = (draw * torch.tensor(space.choices)).long()
            draw = draw.squeeze(-1) if space.kind == "discrete" else draw
            actions[group.name] = draw.to(self.blueprint.device)
        return actions

    def _grouped(self, observations: Sequence[Any]) -> Leaves:
        fields = [
            observation_leaves(observation, agent.name, self.num_envs)
            for agent, observation in zip(self.env.agents, observations, strict=True)
        ]
        return {
            (name, keys.OBSERVATION, *field): torch.stack(
                [fields[i][field].float() for i in members], 1
            )
            for name, members in self._members.items()
            for field in fields[members[0]]
        }


def spare(blueprint: Blueprint, num_envs: int) -> Simulator:
    """A further simulator, which does not repeat the warnings that building the first one gave."""
    with warnings.catch_warnings(action="ignore"):
        return Simulator(blueprint, num_envs)


def _example(space: Any, num_envs: int) -> Any:
    """An observation of the shape that a Gym space describes."""
    if hasattr(space, "spaces"):
        return {name: _example(part, num_envs) for name, part in space.spaces.items()}
    return torch.empty(num_envs, *space.shape)
