"""The TorchRL base class of all our environments: specs from groups, and a lean step."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Bounded, Categorical, Composite, MultiCategorical, TensorSpec, Unbounded
from torchrl.envs import EnvBase

from trl_marl import keys
from trl_marl.envs.batches import Leaves, entries_of, tree_of
from trl_marl.envs.fixed import FixedSteps, Wanted
from trl_marl.envs.info import InfoKeys, fill_missing_info
from trl_marl.errors import UsageError, suggest
from trl_marl.modules.reading import observation_fields
from trl_marl.team import Group

RESET = "_reset"  # [1] bool: TorchRL's key for the envs that a partial reset restarts
_FLAGS = (keys.DONE, keys.TERMINATED, keys.TRUNCATED)


class NeedsHost(Exception):
    """Why some steps cannot be one graph on the device."""


class TeamEnv(EnvBase):
    """A batch of ``num_envs`` copies of a task, played by groups of agents.

    A subclass writes TorchRL's ``_step``, ``_reset`` and ``_set_seed``. ``_step`` returns every
    key of the specs, all three done flags included, in tensors that it never changes afterwards:
    ``step`` neither copies nor checks them. ``_reset`` returns observations for the whole batch,
    of which only the rows under ``"_reset"`` are used if that key is given.

    An env with ``info`` calls ``declare_info`` for each key, and from then on returns it from both
    methods. A key that turns up during play may be declared only while ``info_keys.can_grow``.

    Args:
        groups: the agents and their spaces.
        num_envs: the batch size.
        device: where all tensors live.
        state_size: size of the state at the root, or 0 if there is none.
        teams: the group names of each team; by default all groups are one team.
    """

    #: Whether a reset draws one value for the whole batch, so that the episodes that run side by
    #: side are not independent, and a fair evaluation needs many resets.
    shares_episode_state = False
    #: Whether a step and a reset pass on the keys that they do not know, such as a policy's memory.
    carries_other_keys = True
    #: Whether its steps and resets leave torch's global generator alone.
    has_own_random_stream = False
    #: The only batch size that the task works with, if there is just one.
    fixed_num_envs: int | None = None

    def __init__(
        self,
        groups: Sequence[Group],
        *,
        num_envs: int,
        device: torch.device | str,
        state_size: int = 0,
        teams: Sequence[Sequence[str]] | None = None,
    ) -> None:
        super().__init__(device=device, batch_size=[num_envs])
        self.num_envs = num_envs
        self.groups = {group.name: group for group in groups}
        self.group_map = {group.name: list(group.agents) for group in groups}
        self.teams = None if teams is None else [list(team) for team in teams]
        # EnvBase's properties of these names are too slow to read several times a step.
        self._place, self._root_size = self.device, self.batch_size
        self._group_sizes = {group.name: torch.Size([num_envs, group.size]) for group in groups}
        self._action_shapes = {group.name: self._action_shape(group) for group in groups}
        self.info_keys = InfoKeys()

        observed = {group.name: self._observed_spec(group) for group in groups}
        if state_size:
            observed[keys.STATE] = Unbounded((num_envs, state_size))
        self.full_observation_spec = self._root_spec(observed)
        self.full_action_spec = self._root_spec(
            {group.name: {keys.ACTION: self._action_spec(group)} for group in groups}
        )
        self.full_reward_spec = self._root_spec(
            {name: {keys.REWARD: Unbounded((*size, 1))} for name, size in self._group_sizes.items()}
        )
        self.full_done_spec = self._root_spec({flag: _boolean(num_envs, 1) for flag in _FLAGS})

    def __setattr__(self, name: str, value: Any) -> None:
        # Steps replace such attributes, for which TorchRL's and torch's checks are slow and moot.
        if type(value) in (dict, bool) and name in self.__dict__:
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    def declare_info(
        self,
        group: str,
        path: str | Sequence[str],
        shape: Sequence[int] = (1,),
        optional: bool = True,
    ) -> None:
        """Add ``(group, "info", *path)``, float32 ``[num_envs, agents, *shape]``, to the specs.

        Args:
            optional: whether it can be absent, on some steps or for some agents. It is then zero,
                and ``(group, "has_info", *path)``, bools of the same shape, is false.
        """
        path = (path,) if isinstance(path, str) else tuple(path)
        if group not in self.groups:
            raise UsageError(f"The env has no group '{group}'. {suggest(group, self.groups)}")
        size = (*self._group_sizes[group], *shape)
        spec = self.full_observation_spec.clone()
        spec[group, keys.INFO, *path] = Unbounded(size, device=self._place)
        if optional:
            spec[group, keys.HAS_INFO, *path] = _boolean(*size).to(self._place)
            self.info_keys.optional.add((group, path))
        self.full_observation_spec = spec
        self.info_keys.shapes[group, path] = tuple(shape)

    def set_progress(self, progress: float) -> None:
        """Pass the share of the run that is done, from 0 to 1, to a task that has a curriculum."""

    def uninterrupted(self) -> AbstractContextManager[None]:
        """Nobody changes the task from outside within it, so guards are checked once, on entry."""
        return nullcontext()

    def snapshot(self) -> dict[str, Any] | None:
        """All that ``restore`` needs, as tensors and plain data; None if it cannot be saved."""
        return None

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        """Continue exactly where ``snapshot`` was taken."""
        raise NotImplementedError(f"The state of {type(self).__name__} cannot be restored.")

    def raise_faults(self) -> None:
        """Raise what the steps so far flagged on the device, where they do not stop to look."""

    def to(self, device: torch.device | str) -> "TeamEnv":
        """TorchRL would move only the specs, and leave the simulator behind."""
        if torch.empty(0, device=device).device != torch.empty(0, device=self._place).device:
            raise UsageError(f"This env lives on {self._place}. Build it with device={device}.")
        return self

    def pack(self, entries: dict[str, Any]) -> TensorDict:
        """Wrap ``{group: {key: tensor}, key: tensor}`` as a TensorDict, with no checks."""
        return self._wrap(entries, self._root_size)

    def _nest(self, leaves: Leaves) -> TensorDict:
        return self.pack(tree_of(leaves))

    def _fixed_steps(self, steps: int, restarts: int, wanted: Wanted = None) -> FixedSteps:
        return FixedSteps(self, steps, restarts, wanted)

    def _ready_to_replay(self, steps: int, restarts: bool) -> Hashable:
        """Let so many steps only launch work on the device; returns all that the work rests on."""
        raise NeedsHost("its env steps in Python")

    def _replayed(self, following: Leaves) -> None:
        """A graph has taken steps without Python, and the next one starts from ``following``."""

    def read_actions(self, tensordict: TensorDictBase) -> dict[str, Tensor]:
        """Each group's actions, checked for shape."""
        actions = {}
        for name, shape in self._action_shapes.items():
            group = tensordict._get_str(name, None)
            action = None if group is None else group._get_str(keys.ACTION, None)
            if action is None or action.shape != shape:
                found = "is missing" if action is None else f"has shape {list(action.shape)}"
                raise UsageError(
                    f"The key {(name, keys.ACTION)} {found}; the env needs shape {list(shape)}."
                )
            actions[name] = action
        return actions

    def step(self, tensordict: TensorDictBase) -> TensorDictBase:
        if not self._is_ordinary(tensordict):
            return super().step(tensordict)
        outcome = self._with_new_info(self._step, tensordict)
        tensordict._set_str(keys.NEXT, outcome, validated=True, inplace=False)
        return tensordict

    def fake_tensordict(self) -> TensorDictBase:
        self.info_keys.promised = True  # The caller expects these keys of the next rollout.
        return super().fake_tensordict()

    def _rollout_stop_early(self, **settings: Any) -> list[TensorDictBase]:
        return self._alike_steps(partial(super()._rollout_stop_early, **settings))

    def _rollout_nonstop(self, **settings: Any) -> list[TensorDictBase]:
        return self._alike_steps(partial(super()._rollout_nonstop, **settings))

    def _alike_steps(self, play: Callable[[], list[TensorDictBase]]) -> list[TensorDictBase]:
        steps = self._with_new_info(play)
        self.info_keys.promised = False
        if self.info_keys.optional:
            fill_missing_info(steps)
        return steps

    def _with_new_info(self, play: Callable[..., Any], *arguments: Any) -> Any:
        known, before = self.info_keys, self.info_keys.can_grow
        known.can_grow = before or not known.promised
        try:
            return play(*arguments)
        finally:
            known.can_grow = before

    def step_and_maybe_reset(
        self, tensordict: TensorDictBase
    ) -> tuple[TensorDictBase, TensorDictBase]:
        if not self._is_ordinary(tensordict) or self._post_step_mdp_hooks is not None:
            return super().step_and_maybe_reset(tensordict)
        outcome, start = self._step_and_restart(tensordict)
        following = self._carry_over(tensordict, start)
        tensordict._set_str(keys.NEXT, outcome, validated=True, inplace=False)
        return tensordict, following

    def _step_and_restart(
        self, tensordict: TensorDictBase
    ) -> tuple[TensorDictBase, TensorDictBase]:
        """A step's outcome, and what the next step starts from once ended episodes are reset."""
        outcome = self._step(tensordict)
        done = outcome.get(keys.DONE)
        if not done.any():
            return outcome, outcome
        fresh = self._reset(self.pack({RESET: done}))
        start = _merge(done, fresh, outcome)
        start.update(dict.fromkeys(_FLAGS, torch.zeros_like(done)))
        return outcome, self.pack(start)

    def _is_ordinary(self, tensordict: TensorDictBase) -> bool:
        """Whether the lean path applies; TorchRL's own handles partial steps and preset keys."""
        return (
            type(tensordict) is TensorDict
            and keys.NEXT not in tensordict._tensordict
            and "_step" not in tensordict._tensordict
            and tensordict._batch_size == self._root_size
            and tensordict._device == self._place
        )

    def _carry_over(self, before: TensorDictBase, start: TensorDictBase) -> TensorDict:
        """TorchRL's ``step_mdp``: ``before`` updated by ``start``, less actions and rewards."""
        entries = {**before._tensordict, **start._tensordict}
        entries.pop(RESET, None)
        for key, value in entries.items():
            if key in self._group_sizes:
                own = {**entries_of(before._tensordict[key]), **value._tensordict}
                own.pop(keys.ACTION, None)
                own.pop(keys.REWARD, None)
                entries[key] = _unshared(own, self._group_sizes[key], self._place)
            elif type(value) is not Tensor:
                entries[key] = value.copy()
        return TensorDict._new_unsafe(entries, self._root_size, self._place, nested=False)

    def _wrap(self, entries: dict[str, Any], size: torch.Size) -> TensorDict:
        root = size is self._root_size
        wrapped = {
            key: self._wrap(value, self._group_sizes.get(key, size) if root else size)
            if type(value) is dict
            else value
            for key, value in entries.items()
        }
        return TensorDict._new_unsafe(wrapped, batch_size=size, device=self._place, nested=False)

    def _root_spec(self, entries: dict[str, Any]) -> Composite:
        spec = Composite(shape=self._root_size, device=self._place)
        for key, value in entries.items():
            if isinstance(value, dict):
                value = Composite(value, shape=self._group_sizes[key])
            spec[key] = value.to(self._place)
        return spec

    def _observed_spec(self, group: Group) -> dict[str, TensorSpec]:
        size = self._group_sizes[group.name]
        parts = Composite(shape=size)
        for name, shape in observation_fields(group):
            dtype = torch.uint8 if name in group.observation_bytes else torch.float32
            parts[tuple(name.split("."))] = Unbounded((*size, *shape), dtype=dtype)
        specs = {keys.OBSERVATION: parts if group.observation_fields else parts[keys.OBSERVATION]}
        if group.has_action_mask:
            specs[keys.ACTION_MASK] = _boolean(*size, group.action.width)
        if group.has_alive:
            specs[keys.ALIVE] = _boolean(*size, 1)
        if group.state_size:
            specs[keys.STATE] = Unbounded((*size, group.state_size))
        return specs

    def _action_shape(self, group: Group) -> torch.Size:
        size = self._group_sizes[group.name]
        return size if group.action.kind == "discrete" else size + (group.action.components,)  # noqa: RUF005

    def _action_spec(self, group: Group) -> TensorSpec:
        space, shape = group.action, self._action_shapes[group.name]
        if space.kind == "discrete":
            return Categorical(space.choices[0], shape)
        if space.kind == "multidiscrete":
            return MultiCategorical(list(space.choices)).expand(shape)
        low, high = torch.tensor(space.low), torch.tensor(space.high)
        if low.isinf().all() and high.isinf().all():
            return Unbounded(shape)
        return Bounded(low.expand(shape), high.expand(shape), shape)


def _boolean(*shape: int) -> Categorical:
    return Categorical(2, torch.Size(shape), dtype=torch.bool)


def _unshared(entries: dict[str, Any], size: torch.Size, device: Any) -> TensorDict:
    """Nested TensorDicts get containers of their own, so that a write to one step stays there."""
    for key, value in entries.items():
        if type(value) is TensorDict:
            entries[key] = _unshared(dict(value._tensordict), value._batch_size, value._device)
        elif type(value) is not Tensor:
            entries[key] = value.copy()
    return TensorDict._new_unsafe(entries, size, device, nested=False)


def _merge(done: Tensor, fresh: TensorDictBase, current: TensorDictBase) -> dict[str, Any]:
    """The entries of ``fresh`` where ``done``, and those of ``current`` elsewhere."""
    merged: dict[str, Any] = {}
    for key, value in fresh.items():
        kept = current.get(key, None)  # None for info that this reset is the first to give
        if not isinstance(value, Tensor):
            merged[key] = _merge(done, value, value.empty() if kept is None else kept)
        elif key not in _FLAGS or current.ndim > 1:
            mask = done.view(-1, *[1] * (value.ndim - 1))
            merged[key] = torch.where(mask, value, value.new_zeros(()) if kept is None else kept)
    return merged
