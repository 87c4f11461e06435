"""A TorchRL env from a factory, batched or not, as a source of rows."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDictBase, lazy_stack
from tensordict.utils import is_non_tensor
from torch import Tensor
from torchrl.envs import TransformedEnv
from torchrl.envs.batched_envs import BatchedEnvBase

from trl_marl import keys
from trl_marl.envs.external.codec import Fault
from trl_marl.envs.external.layout import Block, Layout
from trl_marl.envs.external.render import render_frame
from trl_marl.envs.external.report import Report
from trl_marl.envs.external.torchrl_specs import Origin, read_groups
from trl_marl.envs.external.wrappers import find_method
from trl_marl.errors import UsageError
from trl_marl.functional.discrete import one_hot

# TorchRL's PettingZooWrapper marks the agents that take part with this key.
_PRESENT = "mask"


class TorchRLBatch:
    """A ``Batch`` around ``env``. Its tensors stay on the env's device."""

    def __init__(self, env: Any, seeds: Sequence[int], state: bool, info: bool = True) -> None:
        self.env, self.size, self.info = env, len(seeds), info
        if env.batch_size.numel() != self.size:
            raise UsageError(
                f"The factory returned an env of batch size {list(env.batch_size)}. Either return "
                "an unbatched env, or take an argument `num_envs` and return a batch of that size."
            )
        with _one_copy(env) as sample:
            group_map = getattr(sample, "group_map", None) or {}
            self.has_curriculum = find_method(sample, "set_progress") is not None
        self.parts = read_groups(env, group_map)
        if not state:
            self.parts = [(replace(block, state_size=0), origin) for block, origin in self.parts]
        spec = env.full_observation_spec_unbatched.get(keys.STATE, None) if state else None
        state_size = 0 if spec is None else math.prod(spec.shape)
        self.layout = Layout(tuple(block for block, _ in self.parts), state_size)
        self.first = Report([None] * self.size)
        specs = env.full_observation_spec
        holders = [specs, *(specs[origin.group] for _, origin in self.parts if origin.group)]
        if any(keys.INFO in holder.keys() for holder in holders):  # noqa: SIM118
            for block, origin in self.parts:
                self._read_info(self.first, specs.zero(), block, origin, None)
            self.first.info = {k: x.numpy(force=True) for k, x in self.first.info.items()}
        self.seed(seeds)
        self.data: Any = None
        self.alive: dict[str, Tensor] = {}

    def seed(self, seeds: Sequence[int]) -> None:
        self.env.set_seed(seeds[0])

    @torch.no_grad()
    def reset(self, chosen: Tensor) -> Report:
        if self.data is None or chosen.all():
            self.data = self.env.reset()
        else:
            for key, (done_key, *_) in zip(
                self.env.reset_keys, self.env.done_keys_groups, strict=True
            ):
                done = self.data.get(done_key)
                mask = chosen.to(done.device).view(-1, 1).expand(-1, done.numel() // self.size)
                self.data.set(key, mask.reshape(done.shape))
            self.data = self.env.reset(self.data).exclude(*self.env.reset_keys)
        return self._report(self.data, stepped=False)

    @torch.no_grad()
    def step(self, actions: Sequence[Tensor]) -> Report:
        for (block, origin), action in zip(self.parts, actions, strict=True):
            self._write_action(origin, self._native(block, origin, action))
        stepped = self.env.step(self.data)
        self.data = self.env.step_mdp(stepped)
        return self._report(stepped.get(keys.NEXT), stepped=True)

    def set_progress(self, progress: float) -> None:
        if self.has_curriculum:
            find_method(self.env, "set_progress")(progress)

    def draw(self, index: int) -> Any:
        if hasattr(self.env, "draw"):
            return self.env.draw(index)
        if index:
            raise IndexError("render() draws the first env of a batch only")
        return render_frame(self.env)

    def close(self) -> None:
        self.env.close(raise_if_closed=False)

    def _native(self, block: Block, origin: Origin, action: Tensor) -> Tensor:
        form = block.codec.action
        shape, dtype = origin.one_hot or (form.shape, getattr(torch, form.dtype))
        if origin.one_hot:
            picks = action.reshape(self.size, len(block.agents), -1)
            action = one_hot(picks, form.choices)
        action = action.to(self.env.device, dtype)
        return action.reshape(*self.env.batch_size, len(block.agents), *shape)

    def _write_action(self, origin: Origin, action: Tensor) -> None:
        axis = len(self.env.batch_size)
        if origin.group is None:
            self.data.set(origin.action_key, action.squeeze(axis))
        elif origin.indices is None:
            self.data.set((origin.group, origin.action_key), action)
        else:
            members = [member.copy() for member in self.data.get(origin.group).unbind(axis)]
            for i, own in zip(origin.indices, action.unbind(axis), strict=True):
                members[i].set(origin.action_key, own)
            self.data.set(origin.group, lazy_stack(members, axis))

    def _report(self, data: TensorDictBase, stepped: bool) -> Report:
        terminated, truncated = self._end_flags(data)
        pieces, report = [], Report(None)
        for block, origin in self.parts:
            acted = self.alive[block.name] if stepped else False
            entries = self._block_entries(data, block, origin, stepped, truncated)
            pieces += [entries[key] for key in block.widths]
            if self.info:
                self._read_info(report, data, block, origin, entries[keys.ALIVE] | acted)
        if self.layout.state_size:
            pieces.append(self._read(data, None, keys.STATE, self.layout.state_size))
        pieces += [terminated, truncated]
        report.rows = torch.cat([piece.reshape(self.size, -1).float() for piece in pieces], -1)
        return report

    def _read_info(
        self,
        report: Report,
        data: TensorDictBase,
        block: Block,
        origin: Origin,
        shown: Tensor | None,
    ) -> None:
        """The root's info, for every agent, then the group's, for the agents that are ``shown``."""
        axis = len(self.env.batch_size)
        sources: list[tuple[TensorDictBase, slice, int]] = [(data, slice(None), axis)]
        if origin.group is not None:
            own = self._members(data, origin)
            if isinstance(own, LazyStackedTensorDict):  # Its agents may differ in their keys.
                sources += [(x, slice(i, i + 1), axis) for i, x in enumerate(own.unbind(axis))]
            else:
                sources.append((own, slice(None), axis + 1))
        for holder, seats, leading in sources:
            for path, value in _leaves(holder.get(keys.INFO, None)):
                if not isinstance(value, Tensor):
                    report.skipped[path] = "is not a tensor"
                elif report.fits(path, shape := tuple(value.shape[leading:]) or (1,)):
                    numbers = value.float()
                    if (given := holder.get((keys.HAS_INFO, *path), None)) is not None:
                        numbers = numbers.where(given, torch.nan)
                    numbers = numbers.reshape(self.size, -1, *shape)
                    if shown is not None and holder is not data:
                        mask = shown[:, seats].reshape(self.size, -1, *[1] * len(shape))
                        numbers = numbers.where(mask, torch.nan)
                    blank = numbers.new_full((self.size, len(block.agents), *shape), torch.nan)
                    report.info.setdefault((block.name, path, shape), blank)[:, seats] = numbers

    def _end_flags(self, data: TensorDictBase) -> tuple[Tensor, Tensor]:
        """From the root if it has flags; else the episode ends when all agents have."""
        holders = [data]
        if keys.DONE not in data.keys():  # noqa: SIM118
            holders = [data.get(origin.group) for _, origin in self.parts]
        done, terminated = (
            torch.cat([each.get(key).reshape(self.size, -1) for each in holders], -1).all(-1)
            for key in (keys.DONE, keys.TERMINATED)
        )
        return terminated, done & ~terminated

    def _block_entries(
        self, data: TensorDictBase, block: Block, origin: Origin, stepped: bool, cut: Tensor
    ) -> dict[str, Tensor]:
        own = self._members(data, origin)
        present = set(own.keys())
        fields = [
            self._read(own, block, (keys.OBSERVATION, *leaf.path), leaf.size)
            for leaf in block.codec.leaves
        ]
        entries = {keys.OBSERVATION: torch.cat([field.float() for field in fields], -1)}
        for key in block.widths.keys() & {keys.ACTION_MASK, keys.STATE}:
            entries[key] = self._read(own, block, key, block.widths[key])

        alive = torch.ones_like(fields[0][..., :1], dtype=torch.bool)
        before = self.alive[block.name] if stepped else alive
        if flag := next((key for key in (keys.ALIVE, _PRESENT) if key in present), None):
            # Some envs clear the flag of every agent at a time limit, which ends no one's life.
            alive = self._read(own, block, flag, 1).bool()
            if flag == _PRESENT:
                alive = torch.where(cut.view(-1, 1, 1), before, alive)
        if origin.group is not None and keys.TERMINATED in present:
            alive = alive & ~self._read(own, block, keys.TERMINATED, 1).bool()
        entries[keys.ALIVE] = self.alive[block.name] = alive

        if not stepped:
            reward = torch.zeros_like(alive, dtype=torch.float32)
        elif keys.REWARD in present:
            reward = self._read(own, block, keys.REWARD, 1)
        else:
            reward = self._read(data, None, keys.REWARD, 1).expand_as(alive)
        entries[keys.REWARD] = reward
        return entries

    def _members(self, data: TensorDictBase, origin: Origin) -> TensorDictBase:
        if origin.group is None:
            return data
        group, axis = data.get(origin.group), len(self.env.batch_size)
        if origin.indices is None:
            return group
        members = group.unbind(axis)
        return lazy_stack([members[i] for i in origin.indices], axis)

    def _read(self, data: TensorDictBase, block: Block | None, key: Any, width: int) -> Tensor:
        """An entry of a block, or of the root, as ``[envs, agents, width]``."""
        agents = (None,) if block is None else block.agents
        name = key if isinstance(key, str) else ".".join(key)
        value = data.get(key, None)
        if value is None:
            raise Fault(agents[0], name, "is missing")
        if value.numel() != self.size * len(agents) * width:
            problem = f"has shape {list(value.shape)}, but its spec has {width} numbers"
            raise Fault(agents[0], name, problem + (" for each agent" if block else ""))
        return value.reshape(self.size, len(agents), width)


class TorchRLCopy:
    """An unbatched TorchRL env as one of many ``Copies``."""

    def __init__(self, env: Any, seed: int, state: bool) -> None:
        self.batch = TorchRLBatch(env, [seed], state)
        self.layout, self.first = self.batch.layout, self.batch.first
        self.set_progress, self.close = self.batch.set_progress, self.batch.close
        self.blocks = {block.name: block for block in self.layout.blocks}

    def reset(self, seed: int | None, report: Report, index: int) -> None:
        if seed is not None:
            self.batch.seed([seed])
        self.batch.info = report.wants_info
        self._enter(self.batch.reset(torch.ones(1, dtype=torch.bool)), report, index)

    def step(self, actions: Sequence[np.ndarray], report: Report, index: int) -> None:
        self._enter(self.batch.step([torch.tensor(action) for action in actions]), report, index)

    def _enter(self, own: Report, report: Report, index: int) -> None:
        report.rows[index] = own.rows[0].numpy(force=True)
        report.skipped |= own.skipped
        for (group, path, shape), value in own.info.items():
            report.table(self.blocks[group], path, shape)[index] = value[0].numpy(force=True)

    def draw(self) -> Any:
        return self.batch.draw(0)


@contextmanager
def _one_copy(env: Any) -> Iterator[Any]:
    """``env``, or one like those in a ``SerialEnv`` or ``ParallelEnv``, to read attributes from.

    Asking a ``ParallelEnv`` for an attribute that its envs lack would kill its workers.
    """
    inner = env
    while isinstance(inner, TransformedEnv):
        inner = inner.base_env
    if not isinstance(inner, BatchedEnvBase):
        yield env
        return
    sample = inner.create_env_fn[0](**inner.create_env_kwargs[0])
    try:
        yield sample
    finally:
        sample.close(raise_if_closed=False)


def _leaves(info: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(info, TensorDictBase) and not is_non_tensor(info):
        for name, value in info.items():
            yield from _leaves(value, (*path, name))
    elif info is not None and path != (keys.ACTION_MASK,):
        yield path or (keys.INFO,), info
