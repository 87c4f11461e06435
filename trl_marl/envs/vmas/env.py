"""The TorchRL env around a VMAS simulator."""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_marl import keys
from trl_marl.envs.base import RESET, NeedsHost, TeamEnv
from trl_marl.envs.fixed import FLAGS, FixedSteps, Same, Wanted
from trl_marl.envs.vmas.compiler.whole import WholeEngine
from trl_marl.envs.vmas.engine import Engine, SurveyedEngine, fits, merged
from trl_marl.envs.vmas.fixed import KernelSteps
from trl_marl.envs.vmas.groups import find_teams
from trl_marl.envs.vmas.obstacles import find_obstacles
from trl_marl.envs.vmas.resets.pool import StartPool
from trl_marl.envs.vmas.resets.ring import RingPool
from trl_marl.envs.vmas.rollout import roll_out
from trl_marl.envs.vmas.simulator import Leaves
from trl_marl.envs.vmas.state import State
from trl_marl.errors import UsageError

_LEAN_SETTINGS = {"auto_reset", "break_when_any_done", "tensordict"}

Method = TypeVar("Method", bound=Callable[..., Any])


def _entry(method: Method) -> Method:
    """For every way into the env: the task may have been changed since the last."""

    @functools.wraps(method)
    def entered(self: "VmasTeamEnv", *args: Any, **kwargs: Any) -> Any:
        if self._inside:
            return method(self, *args, **kwargs)
        with self.uninterrupted():
            return method(self, *args, **kwargs)

    return cast(Method, entered)


def _shapes(leaves: Leaves) -> dict[tuple[str, ...], torch.Size]:
    return {key: x.shape for key, x in leaves.items()}


class VmasTeamEnv(TeamEnv):
    """A VMAS scenario with the keys of TorchRL's ``VmasEnv``; ``make_vmas_env`` builds it.

    Args:
        pool: None if no start state comes from one.
        example: the outcome of a step, for the keys of its info.
        compiles_resets: whether a kernel may make the resets that the pool does not.

    Attributes:
        route: one line that says how steps and resets are computed, and why.
        compiled: whether the whole step, or its physics, runs as a kernel.
    """

    has_own_random_stream = True

    def __init__(
        self,
        engine: Engine,
        pool: StartPool | None,
        route: str,
        example: Leaves,
        compiles_resets: bool = False,
    ) -> None:
        simulator = engine.simulator
        super().__init__(
            simulator.groups,
            num_envs=simulator.num_envs,
            device=simulator.blueprint.device,
            teams=find_teams(simulator.env, simulator.groups),
        )
        self.route, self.compiled = route, type(engine) not in (Engine, SurveyedEngine)
        self._engine, self._pool, self._blueprint = engine, pool, simulator.blueprint
        self._compiles_resets = compiles_resets
        self._surveyed = engine if isinstance(engine, SurveyedEngine) else None
        self._continuous = simulator.blueprint.actions == "continuous"
        self._action_type = torch.float32 if self._continuous else torch.int64
        self._inside = self._is_watched = False
        self._observed: Leaves = {}  # each env's latest observation and info
        self._info_leaves: set[tuple[str, ...]] = set()
        self._usual_keys: set[tuple[str, ...]] = set()
        self._declare(example, optional=False)
        self._blueprint.shared.admit(None)
        self._first_changes = dict(simulator.changes or {})

    @property
    def scenario(self) -> Any:
        """The scenario, to read or change between steps. Its tensors are kept up to date."""
        self._is_watched = True
        with self.uninterrupted():
            return self._engine.current().env.scenario

    @contextmanager
    def uninterrupted(self) -> Iterator[None]:
        if self._inside:
            yield
            return
        self._inside = True
        try:
            self._engine.simulator.enter()
            self._engine.notice_changes()
            yield
            if self._is_watched:
                self._engine.current()
        finally:
            self._inside = False
            self._blueprint.shared.admit(None)

    @_entry
    def set_progress(self, progress: float) -> None:
        if hasattr(self._engine.simulator.env.scenario, "set_progress"):
            with self._blueprint.file.blamed("fails in set_progress"):
                self._engine.current().set_progress(progress)
            self._engine.notice_changes(expected=True)
            self._follow_settings()

    @_entry
    def draw(self, index: int = 0, size: int = 480) -> np.ndarray:
        """A picture ``[size, size, 3]`` of one env, as bytes. It needs no display."""
        from trl_marl.envs.vmas.drawing import draw_world

        if not 0 <= index < self.num_envs:
            raise UsageError(f"There is no env {index} to draw: there are {self.num_envs}.")
        return draw_world(self._engine.current().world, index, size)

    @_entry
    def obstacles(self) -> list[str]:
        """All that keeps steps or resets off the fastest route, with lines and rewrites."""
        if self._surveyed is None:
            return []
        has_pool = bool(self._pool and self._pool.proof and self._pool.proof.alone is not None)
        return find_obstacles(self._surveyed, of_resets=not has_pool)

    @_entry
    def raise_faults(self) -> None:
        self._engine.raise_faults()
        self._name_what_is_left_out()

    @_entry
    def snapshot(self) -> dict[str, Any] | None:
        simulator = self._engine.current()
        state = State(simulator)
        if state.hidden:
            return None
        self._follow_settings(always=True)
        return {
            "num_envs": self.num_envs,
            "simulator": state.snapshot(),
            "random": simulator.stream.snapshot(),
            "starts": None if self._pool is None else self._pool.snapshot(),
            "constants": self._surveyed and self._surveyed.constants.snapshot(),
            "observed": [[list(key), x.clone()] for key, x in self._observed.items()],
        }

    @_entry
    def restore(self, snapshot: Mapping[str, Any]) -> None:
        if snapshot["num_envs"] != self.num_envs:
            raise UsageError(
                f"The saved state has {snapshot['num_envs']} envs, but this env has "
                f"{self.num_envs}. Set num_envs={snapshot['num_envs']}."
            )
        simulator, shared, surveyed = self._engine.release(), self._blueprint.shared, self._surveyed
        like_this = State(surveyed.survey.large) if surveyed else None
        if simulator.changes is not None:  # The user's modules are as the training env has them.
            shared.admit(None)
            simulator.changes = dict(self._first_changes)
        State(simulator).restore(snapshot["simulator"], like_this, spare=shared.lends)
        simulator.stream.restore(snapshot["random"])
        if surveyed:
            surveyed.constants.restore(snapshot.get("constants"), surveyed.has_stepped())
        if self._pool is not None:
            unused = self._pool.snapshot() | {"refills": 0, "used": 0}
            self._pool.restore(snapshot["starts"] or unused)
        self._follow_settings(always=True)
        observed = {tuple(key): x.to(self._place) for key, x in snapshot["observed"]}
        if self._blueprint.info.reported:
            self._declare(observed, optional=True)
        self._observed = self._as_declared(observed, missing=0.0) if observed else {}

    def rollout(
        self, max_steps: int, policy: Any = None, callback: Any = None, **settings: Any
    ) -> TensorDictBase:
        """TorchRL's. It is quickest with ``break_when_any_done=False`` and no callback."""
        fixed = self._fixed_steps(max_steps, restarts=max_steps - 1)  # as TorchRL has it
        resets, start = settings.get("auto_reset", True), settings.get("tensordict")
        if not (
            isinstance(fixed, KernelSteps)
            and settings.keys() <= _LEAN_SETTINGS
            and settings.get("break_when_any_done") is False
            and (resets or start is not None)
            and max_steps > 1
            and callback is None
            and self._post_step_mdp_hooks is None
            and not self._is_watched
        ):
            return super().rollout(max_steps, policy, callback, **settings)
        start = self.reset(start) if resets else self.maybe_reset(start)
        return roll_out(fixed, policy, start, max_steps)

    def _fixed_steps(self, steps: int, restarts: int, wanted: Wanted = None) -> FixedSteps:
        if isinstance(self._engine, WholeEngine) and not self._engine.stays_on_device:
            return KernelSteps(self, self._engine, steps, restarts, wanted)
        return super()._fixed_steps(steps, restarts, wanted)

    def _ready_to_replay(self, steps: int, restarts: bool) -> Hashable:
        if not (isinstance(self._engine, WholeEngine) and self._engine.stays_on_device):
            raise NeedsHost("its scenario does not compile whole")
        footing, pool = (self._engine.ready_to_replay(restarts), len(self._info_leaves)), self._pool
        if not restarts:
            return footing
        self._follow_settings()
        if not (isinstance(pool, RingPool) and pool.proof and pool.proof.alone is not None):
            raise NeedsHost("its scenario's resets cannot come from a pool")
        pool.reserve(steps)
        return footing, Same(pool.proof, pool.ring)

    def _replayed(self, following: Leaves) -> None:
        self._observed = {key: following[key] for key in self._observed}
        if isinstance(self._engine, WholeEngine) and self._engine.resident:
            self._engine.resident.is_behind = True
        if isinstance(self._pool, RingPool):
            self._pool.lose_count()

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            self._engine.simulator.stream.seed(seed)
            if self._pool is not None:
                self._pool.seed(seed)

    @_entry
    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self._nest(self._advance(tensordict))

    @_entry
    def _reset(self, tensordict: TensorDictBase | None = None, **_: Any) -> TensorDictBase:
        done = None if tensordict is None else tensordict.get(RESET, None)
        if done is None or not self._observed:
            self._observed = self._as_declared(self._reset_in_vmas(None), missing=0.0)
        else:
            self._restart(done.reshape(self.num_envs).contiguous())
        return self._nest(self._observed | self._cleared_flags())

    @_entry
    def _step_and_restart(
        self, tensordict: TensorDictBase
    ) -> tuple[TensorDictBase, TensorDictBase]:
        leaves = self._advance(tensordict)
        outcome = self._nest(leaves)
        if not self._restart(leaves[FLAGS[0]]):
            return outcome, outcome
        return outcome, self._nest(self._observed | self._cleared_flags())

    def _advance(self, tensordict: TensorDictBase) -> Leaves:
        actions = self.read_actions(tensordict)
        dtype = self._action_type
        for name, action in actions.items():
            if action.dtype is not dtype or action.device != self._place:
                if action.is_floating_point() and not self._continuous:
                    raise UsageError(
                        f"The key {(name, keys.ACTION)} holds {action.dtype}, but the env's "
                        "actions are discrete. Pass integers."
                    )
                actions[name] = action.to(self._place, dtype)
        leaves = self._engine.step(actions)
        if leaves.keys() != self._usual_keys or not self.compiled:
            declared = self._as_declared(leaves, missing=torch.nan)
            self._usual_keys, leaves = set(declared), declared
        self._observed = {k: x for k, x in leaves.items() if k[1:] not in ((), (keys.REWARD,))}
        return leaves

    def _restart(self, done: Tensor) -> bool:
        """Reset the envs that are ``done``; False if it is known that there are none."""
        if not (self._engine.stays_on_device or done.any()):
            return False
        starts = self._pool.take(done) if self._pool and self._follow_settings() else None
        if starts and self._surveyed:
            fresh = self._surveyed.restart(starts, done, self._observed)
        elif self._engine.stays_on_device and not done.any():
            return False
        elif (
            self._compiles_resets
            and self._surveyed
            and (made := self._surveyed.reset(done.view(-1, 1), self._observed))
        ):
            fresh = made
        else:
            indices = done.view(-1).nonzero().view(-1).tolist()
            # As TorchRL does: some scenarios choose their goal only when the whole batch is reset.
            fresh = self._reset_in_vmas(None if len(indices) == self.num_envs else indices)
            fresh = merged(done, fresh, self._observed)
        if _shapes(fresh) != _shapes(self._observed):
            fresh = merged(done, *(self._as_declared(x, 0.0) for x in (fresh, self._observed)))
        self._observed = fresh
        return True

    def _reset_in_vmas(self, indices: list[int] | None) -> Leaves:
        simulator = self._engine.release()
        simulator.reset(indices)
        return simulator.observe()

    def _follow_settings(self, always: bool = False) -> bool:
        """Let the pool see the scenario as it is now; False if it is too early for that."""
        reading = self._surveyed.reading() if self._surveyed and (always or self._pool) else None
        if reading and self._pool:
            self._pool.follow(reading)
        return reading is not None

    def _declare(self, leaves: Leaves, optional: bool) -> None:
        for key, value in leaves.items():
            if key[1:2] == (keys.INFO,) and key not in self._info_leaves:
                twin = (key[0], keys.HAS_INFO, *key[2:])
                has_twin = optional or twin in leaves
                self.declare_info(key[0], key[2:], value.shape[2:], has_twin)
                self._info_leaves |= {key, twin} if has_twin else {key}
        self._name_what_is_left_out()

    def _name_what_is_left_out(self) -> None:
        plan = self._blueprint.info
        for path, reason in plan.left_out.items() if plan.reported else ():
            self.info_keys.skip(path, reason)

    def _as_declared(self, leaves: Leaves, missing: float) -> Leaves:
        """With exactly the info of the specs: a scenario's keys may come and go."""
        if self.info_keys.can_grow:
            self._declare(leaves, optional=True)
        found = {k: x for k, x in leaves.items() if k[1:2] not in ((keys.INFO,), (keys.HAS_INFO,))}
        for (group, path), shape in self.info_keys.shapes.items():
            key, twin = (group, keys.INFO, *path), (group, keys.HAS_INFO, *path)
            size = (*self._group_sizes[group], *shape)
            is_there = fits(leaves, key, size)
            blank = 0.0 if twin in self._info_leaves else missing
            found[key] = leaves[key] if is_there else torch.full(size, blank, device=self._place)
            has = leaves.get(twin) if is_there else None
            if twin in self._info_leaves:
                found[twin] = torch.full(size, is_there, device=self._place) if has is None else has
            elif has is not None:
                found[key] = found[key].where(has, missing)
        return found

    def _cleared_flags(self) -> Leaves:
        flags = torch.zeros(3, self.num_envs, 1, dtype=torch.bool, device=self._place)
        return dict(zip(FLAGS, flags.unbind(), strict=True))
