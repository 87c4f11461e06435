"""One VMAS environment, on its own random stream, that speaks in groups."""

import copy
import functools
import inspect
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from trl_marl import keys
from trl_marl.envs.batches import Leaves as Leaves
from trl_marl.envs.vmas import objects, placements
from trl_marl.envs.vmas.arguments import names_looked_up
from trl_marl.envs.vmas.groups import find_groups, observation_leaves
from trl_marl.envs.vmas.info import InfoPlan, stack_info
from trl_marl.envs.vmas.randomness import RandomStream
from trl_marl.envs.vmas.scenarios import Maker, ScenarioFile
from trl_marl.envs.vmas.shared import Changes, SharedState
from trl_marl.errors import RunError, UsageError
from trl_marl.team import ActionKind

#: A part of a step: what it gives, and for which agent. ``MOVE`` is all up to the rewards.
Stage = tuple[str, int]
MOVE = ("move", 0)
#: What some stages gave.
Pieces = dict[tuple[Stage, tuple[str, ...]], Tensor]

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
    shared: SharedState
    info: InfoPlan = field(default_factory=InfoPlan)


class Simulator:
    """VMAS's ``Environment``, called beneath the wrapper that gives all of them one stream.

    Args:
        guest: whether its changes to the user's imported modules stay its own.
        checked: whether to refuse arguments that the scenario does not read.
    """

    #: While a kernel is being checked, the key of the script that its draws follow.
    script = 0

    def __init__(
        self, blueprint: Blueprint, num_envs: int, guest: bool = False, checked: bool = True
    ) -> None:
        self.blueprint, self.num_envs = blueprint, num_envs
        self.stream = RandomStream(blueprint.seed, blueprint.device)
        self.changes: Changes | None = {} if guest else None
        file, watch = blueprint.file, placements.LoopWatch()
        with file.blamed("cannot be built"), self._running(grad=True):
            kind = file.load_maker()
            arguments = file.arguments(kind)
            if checked:
                arguments.check(blueprint.kwargs, _settings_of_vmas())
            with (
                arguments.watching(blueprint.kwargs if checked else ()) as suspects,
                watch.active() if checked else nullcontext(),
            ):
                self._build(kind, arguments.of_constructor)
        env, self._has_own_loop = self.env, watch.saw_own_loop
        self._examples = [_example(space, num_envs) for space in env.observation_space.spaces]
        # They are not simulator state, and each holds a random generator of its own.
        del env.action_space, env.observation_space
        self._find_groups()
        # VMAS calls an argument unused too soon if the scenario reads it later.
        if suspects and (unread := set(suspects) - self._arguments_read()):
            raise arguments.unused(min(unread))

    def split_actions(self) -> None:
        """Take multi-discrete actions in place of discrete ones."""
        self.blueprint = replace(self.blueprint, actions="multidiscrete")
        self.env.multidiscrete_actions = True
        self._find_groups()

    def _find_groups(self) -> None:
        self.groups = find_groups(self.env, self._examples, self.blueprint.actions)
        index = {agent.name: i for i, agent in enumerate(self.env.agents)}
        self._members = {group.name: [index[a] for a in group.agents] for group in self.groups}

    def _build(self, kind: Maker, of_constructor: Mapping[str, bool]) -> None:
        blueprint, environment = self.blueprint, _environment_class()
        kwargs = copy.deepcopy(dict(blueprint.kwargs))
        given = {name: kwargs.pop(name) for name in of_constructor if name in kwargs}
        scenario = blueprint.file.make(kind, given)
        self.env = env = environment.__new__(environment)
        # VMAS's own seeding would also reseed every GPU of the process.
        env._seed = self.stream.seed_active
        # Past VMAS, which would keep an argument that is named like one of its settings.
        scenario.env_make_world = functools.partial(scenario.env_make_world, **kwargs)
        environment.__init__.__wrapped__(
            env,
            scenario,
            num_envs=self.num_envs,
            device=blueprint.device,
            seed=blueprint.seed,
            max_steps=blueprint.max_steps,
            continuous_actions=blueprint.actions == "continuous",
            multidiscrete_actions=blueprint.actions == "multidiscrete",
            terminated_truncated=True,
        )
        del env._seed, scenario.env_make_world
        self.world = env.world
        objects.SIMULATIONS.update({id(x): x for x in (scenario, env.world)})

    def _arguments_read(self) -> set[str]:
        def play(kwargs: dict[str, Any]) -> None:
            simulator = spare(replace(self.blueprint, kwargs=kwargs), self.num_envs)
            with self.blueprint.file.blamed("fails in its step"):
                simulator.step(simulator.random_actions(torch.Generator()))
                simulator.reset([0])

        return names_looked_up(self.blueprint.kwargs, play)

    def enter(self) -> None:
        """Make the user's imported modules look as this simulator left them."""
        self.blueprint.shared.admit(self.changes)

    @contextmanager
    def _running(self, grad: bool = False) -> Iterator[None]:
        self.enter()
        with self.stream.active(), torch.set_grad_enabled(grad), placements.giving_up():
            yield

    def step(self, actions: Mapping[str, Tensor]) -> Leaves:
        """Each group's observations, rewards and info, and the three done flags."""
        return self.assemble(self.run(self.stages(), actions))

    def stages(self) -> list[Stage]:
        """The parts of a step, in VMAS's order."""
        agents, plan = range(len(self.env.agents)), self.blueprint.info
        own = [(name, i) for name in (keys.REWARD, keys.OBSERVATION) for i in agents]
        info = [(keys.INFO, 0)] if plan.reported or plan.has_effects else []
        return [MOVE, *own, *info, (keys.DONE, 0)]

    def run(self, stages: Sequence[Stage], actions: Mapping[str, Tensor]) -> Pieces:
        with self._running():
            return {
                (stage, key): value
                for stage in stages
                for key, value in self._stage(*stage, actions).items()
            }

    def assemble(self, pieces: Pieces) -> Leaves:
        """Stack what the stages gave for each agent by group."""
        by_stage: dict[Stage, Leaves] = {}
        for (stage, key), value in pieces.items():
            by_stage.setdefault(stage, {})[key] = value
        leaves = {
            (group, name, *field): torch.stack([by_stage[name, i][field] for i in members], 1)
            for name in (keys.OBSERVATION, keys.REWARD)
            for group, members in self._members.items()
            for field in by_stage.get((name, members[0]), ())
        }
        return leaves | by_stage.get((keys.INFO, 0), {}) | by_stage.get((keys.DONE, 0), {})

    def after_physics(self) -> Leaves:
        """The part of ``step`` that follows the physics, but for the count of steps."""
        with self._running():
            self.env.scenario.post_step()
        return self.outcome()

    def outcome(self) -> Leaves:
        """The last part of that."""
        return self.assemble(self.run(self.stages()[1:], {}))

    def reset(self, indices: Sequence[int] | None = None) -> None:
        """VMAS's own reset of the whole batch, or of some envs in turn."""
        watch = placements.LoopWatch().active() if self._has_own_loop else nullcontext()
        with self._running(), watch:
            if indices is None:
                self.env._reset(return_observations=False)
            for index in indices or ():
                self.env._reset_at(index, return_observations=False)

    def observe(self) -> Leaves:
        """What all envs show after a reset: observations and, if it can be had then, info."""
        stages = [(keys.OBSERVATION, i) for i in range(len(self.env.agents))]
        return self.assemble(
            self.run(stages + [(keys.INFO, 0)] * self.blueprint.info.at_resets, {})
        )

    def info(self) -> Leaves:
        with self._running():
            return self._info()

    def set_progress(self, progress: float) -> None:
        with self._running():
            self.env.scenario.set_progress(progress)

    def _stage(self, name: str, index: int, actions: Mapping[str, Tensor]) -> Leaves:
        """Its results are copies: the scenario may reuse its tensors."""
        env = self.env
        if name == keys.REWARD:
            agent = env.agents[index]
            return {
                (): self._column(env.scenario.reward(agent), f"reward of '{agent.name}'").float()
            }
        if name == keys.OBSERVATION:
            agent = env.agents[index]
            leaves = observation_leaves(env.scenario.observation(agent), agent.name, self.num_envs)
            return {field: x.to(torch.float32, copy=True) for field, x in leaves.items()}
        if name == keys.INFO:
            info = self._info()
            return info if self.blueprint.info.reported else {}
        if name == keys.DONE:
            ended, cut_off = (self._column(flags, "done()").bool() for flags in env._done())
            return {(keys.TERMINATED,): ended, (keys.TRUNCATED,): cut_off, (name,): ended | cut_off}
        self._move(actions)
        return {}

    def _move(self, actions: Mapping[str, Tensor]) -> None:
        per_agent: list[Any] = [None] * len(self.env.agents)
        for name, members in self._members.items():
            for i, action in zip(members, actions[name].unbind(1), strict=True):
                per_agent[i] = action.reshape(self.num_envs, -1)
        try:
            type(self.env).step.__wrapped__(self.env, per_agent)
        except AssertionError as error:
            if traceback.extract_tb(error.__traceback__)[-1].name in ACTION_CHECKS:
                raise RunError(BAD_ACTION) from error
            raise

    def _column(self, value: Any, what: str) -> Tensor:
        """A copy as ``[envs, 1]``."""
        if not isinstance(value, Tensor) or value.numel() != self.num_envs:
            found = f"has the shape {list(value.shape)}" if isinstance(value, Tensor) else None
            raise UsageError(
                f"The scenario's {what} {found or f'is a {type(value).__name__}'}. It must be a "
                f"tensor with one number for each env: [{self.num_envs}]."
            )
        return value.reshape(self.num_envs, 1).clone()

    def _info(self) -> Leaves:
        env, plan = self.env, self.blueprint.info
        leaves: Leaves = {}
        rows = [
            plan.rows(env.scenario.info(agent), self.num_envs, self.blueprint.device)
            for agent in env.agents
        ]
        for name, members in self._members.items():
            leaves |= stack_info(name, [rows[i] for i in members], plan)
        return leaves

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


def spare(blueprint: Blueprint, num_envs: int) -> Simulator:
    """A further simulator, which does not repeat the warnings that building the first one gave."""
    with warnings.catch_warnings(action="ignore"):
        return Simulator(blueprint, num_envs, guest=True, checked=False)


@functools.cache
def _environment_class() -> Any:
    """VMAS's, with a step that stops after the physics: ``Simulator`` asks for the results."""
    from vmas.simulator.environment import Environment

    def results(self: Any, *, get_rewards: bool, **others: Any) -> Any:
        if not get_rewards:
            return Environment._get_from_scenario(self, get_rewards=False, **others)

    return type(
        "Environment", (Environment,), {"_get_from_scenario": results, "__module__": __name__}
    )


def _settings_of_vmas() -> list[str]:
    return [*inspect.signature(_environment_class().__init__).parameters, "batch_dim"]


def _example(space: Any, num_envs: int) -> Any:
    """An observation of the shape that a Gym space describes."""
    if hasattr(space, "spaces"):
        return {name: _example(part, num_envs) for name, part in space.spaces.items()}
    return torch.empty(num_envs, *space.shape, device="meta")
