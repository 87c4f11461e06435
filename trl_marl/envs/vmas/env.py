"""The TorchRL env around a VMAS simulator."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_marl import keys
from trl_marl.envs.base import RESET, TeamEnv
from trl_marl.envs.vmas.compiler.route import choose_engine
from trl_marl.envs.vmas.engine import Engine
from trl_marl.envs.vmas.groups import find_teams
from trl_marl.envs.vmas.scenarios import ScenarioFile
from trl_marl.envs.vmas.simulator import Blueprint, Leaves, Simulator
from trl_marl.envs.vmas.starts import DeviceStartPool, StartPool
from trl_marl.envs.vmas.state import State
from trl_marl.envs.vmas.survey import Survey
from trl_marl.errors import UsageError, suggest
from trl_marl.team import ActionKind

logger = logging.getLogger(__name__)

_FLAGS = ((keys.DONE,), (keys.TERMINATED,), (keys.TRUNCATED,))
_STEPS_BETWEEN_LOOKS = 128  # how long an accelerator can go on if every env restarts every step


class VmasTeamEnv(TeamEnv):
    """A VMAS scenario with the keys of TorchRL's ``VmasEnv``; ``make_vmas_env`` builds it.

    Attributes:
        route: one line that says how steps are computed, and why.
        compiled: whether the whole step, or its physics, runs as a kernel.
    """

    def __init__(self, engine: Engine, route: str) -> None:
        simulator, survey = engine.simulator, engine.survey
        super().__init__(
            simulator.groups,
            num_envs=simulator.num_envs,
            device=simulator.blueprint.device,
            teams=find_teams(simulator.env, simulator.groups),
        )
        self.route, self.compiled = route, type(engine) is not Engine
        self.shares_episode_state = survey.shares_draws
        self._engine = engine
        self._continuous = simulator.blueprint.actions == "continuous"
        self._observed: Leaves = {}
        self._pool: StartPool | None = None
        if engine.stays_on_device and not survey.own_resets:
            self._pool = DeviceStartPool(engine, _STEPS_BETWEEN_LOOKS * self.num_envs)
        elif not survey.own_resets:
            # A reset costs about as much for 2,000 states as for a few, but holds more memory.
            size = max(min(16 * self.num_envs + 64, 2048), 2 * self.num_envs)
            self._pool = StartPool(engine, size)

    def draw(self, index: int = 0, size: int = 480) -> np.ndarray:
        """A picture ``[size, size, 3]`` of one env, as bytes. It needs no display."""
        from trl_marl.envs.vmas.drawing import draw_world

        if not 0 <= index < self.num_envs:
            raise UsageError(f"There is no env {index} to draw: there are {self.num_envs}.")
        return draw_world(self._engine.release().world, index, size)

    def raise_faults(self) -> None:
        self._engine.raise_faults()
        if self._pool is not None:
            self._pool.settle()

    def snapshot(self) -> dict[str, Any] | None:
        simulator = self._engine.release()
        state = State(simulator)
        if state.hidden:
            return None
        return {
            "num_envs": self.num_envs,
            "simulator": state.snapshot(),
            "random": simulator.stream.snapshot(),
            "starts": None if self._pool is None else self._pool.snapshot(),
            "observed": [[list(key), x.clone()] for key, x in self._observed.items()],
        }

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        if snapshot["num_envs"] != self.num_envs:
            raise UsageError(
                f"The saved state has {snapshot['num_envs']} envs, but this env has "
                f"{self.num_envs}. Set num_envs={snapshot['num_envs']}."
            )
        simulator = self._engine.release()
        State(simulator).restore(snapshot["simulator"], State(self._engine.survey.large))
        simulator.stream.restore(snapshot["random"])
        if self._pool is not None and snapshot["starts"] is not None:
            self._pool.restore(snapshot["starts"])
        self._observed = {tuple(key): x.to(self._place) for key, x in snapshot["observed"]}

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            self._engine.simulator.stream.seed(seed)
            if self._pool is not None:
                self._pool.seed(seed)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self._nest(self._advance(tensordict))

    def _reset(self, tensordict: TensorDictBase | None = None, **_: Any) -> TensorDictBase:
        done = None if tensordict is None else tensordict.get(RESET, None)
        if done is None or not self._observed:
            self._observed.update(self._engine.release().reset())
        else:
            self._restart(done.reshape(self.num_envs).contiguous())
        return self._nest(self._observed | self._cleared_flags())

    def _step_and_restart(
        self, tensordict: TensorDictBase
    ) -> tuple[TensorDictBase, TensorDictBase]:
        leaves = self._advance(tensordict)
        outcome = self._nest(leaves)
        if not self._restart(leaves[_FLAGS[0]]):
            return outcome, outcome
        return outcome, self._nest(self._observed | self._cleared_flags())

    def _advance(self, tensordict: TensorDictBase) -> Leaves:
        actions = self.read_actions(tensordict)
        dtype = torch.float32 if self._continuous else torch.int64
        for name, action in actions.items():
            if action.dtype is not dtype or action.device != self._place:
                if action.is_floating_point() and not self._continuous:
                    raise UsageError(
                        f"The key {(name, keys.ACTION)} holds {action.dtype}, but the env's "
                        "actions are discrete. Pass integers."
                    )
                actions[name] = action.to(self._place, dtype)
        leaves = self._engine.step(actions)
        self._observed.update({k: x for k, x in leaves.items() if k[1:2] == (keys.OBSERVATION,)})
        return leaves

    def _restart(self, done: Tensor) -> bool:
        """Reset the envs that are ``done``; False if it is known that there are none."""
        pool = self._pool
        if pool is None or not self._engine.can_use_pool(done):
            if not (indices := done.view(-1).nonzero().view(-1).tolist()):
                return False
            # Some scenarios choose their goal only when the whole batch is reset.
            whole = len(indices) == self.num_envs
            fresh = self._engine.release().reset(None if whole else indices)
            for key, x in self._observed.items():
                self._observed[key] = torch.where(done.view(-1, *[1] * (x.ndim - 1)), fresh[key], x)
        elif (taken := pool.take(done)) is None:
            return False
        else:
            self._engine.restart(pool, taken)
            for key, x in self._observed.items():
                self._observed[key] = pool.paste(x, pool.observations[key], taken)
        return True

    def _cleared_flags(self) -> Leaves:
        flags = torch.zeros(3, self.num_envs, 1, dtype=torch.bool, device=self._place)
        return dict(zip(_FLAGS, flags.unbind(), strict=True))

    def _nest(self, leaves: Leaves) -> TensorDictBase:
        root: dict[str, Any] = {}
        for key, value in leaves.items():
            branch = root
            for name in key[:-1]:
                branch = branch.setdefault(name, {})
            branch[key[-1]] = value
        return self.pack(root)


def make_vmas_env(
    scenario: str | Path,
    *,
    num_envs: int,
    seed: int = 0,
    device: torch.device | str = "cpu",
    compile: bool | Literal["auto"] = "auto",
    actions: ActionKind | Literal["auto"] = "auto",
    prefer: Sequence[ActionKind] = ("continuous",),
    max_steps: int | None = 100,
    kwargs: Mapping[str, Any] | None = None,
) -> VmasTeamEnv:
    """Build a batch of envs from a VMAS scenario.

    Args:
        scenario: the name of one of VMAS's scenarios, or the path of a ``.py`` file.
        num_envs: the batch size.
        seed: seeds the env's own random stream.
        device: where the simulator runs.
        compile: ``"auto"`` takes the fastest route that is safe; ``True`` makes it an error if
            that is plain VMAS; ``False`` runs plain VMAS.
        actions: the kind of actions; ``"auto"`` is the first of ``prefer``.
        prefer: the kinds of actions that the algorithm takes, best first.
        max_steps: the time limit, which truncates an episode; None for no limit.
        kwargs: the scenario's arguments.
    """
    kind = prefer[0] if actions == "auto" else actions
    if kind not in get_args(ActionKind):
        raise UsageError(f"There are no '{kind}' actions. {suggest(kind, get_args(ActionKind))}")
    if compile not in (True, False, "auto"):
        raise UsageError(f"task.compile must be true, false or auto, but it is {compile!r}.")
    if num_envs < 1 or (max_steps is not None and max_steps < 1):
        raise UsageError(f"num_envs ({num_envs}) and max_steps ({max_steps}) must be at least 1.")
    place = torch.empty(0, device=device).device  # with its index, as tensors report it
    blueprint = Blueprint(ScenarioFile(scenario), dict(kwargs or {}), kind, max_steps, place, seed)
    # The survey reads tensors' version counters, which inference mode does not keep.
    with torch.inference_mode(False):
        simulator = Simulator(blueprint, num_envs)
        survey = Survey(simulator)
        engine, route = Engine(simulator, survey), "plain VMAS, as asked"
        if compile:
            engine, route = choose_engine(simulator, survey, required=compile is True)
    route = f"{blueprint.file.name}: {route}"
    logger.info(route)
    return VmasTeamEnv(engine, route)
