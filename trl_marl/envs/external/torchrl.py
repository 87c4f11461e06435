"""A TorchRL env from a factory, batched or not, as a source of rows."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, lazy_stack
from torch import Tensor

from trl_marl import keys
from trl_marl.envs.external.codec import Fault
from trl_marl.envs.external.layout import Block, Layout
from trl_marl.envs.external.render import render_frame
from trl_marl.envs.external.torchrl_specs import Origin, read_groups
from trl_marl.errors import UsageError
from trl_marl.functional.discrete import one_hot

# TorchRL's PettingZooWrapper marks the agents that take part with this key.
_PRESENT = "mask"


class TorchRLBatch:
    """A ``Batch`` around ``env``. Its tensors stay on the env's device."""

    def __init__(self, env: Any, seeds: Sequence[int]) -> None:
        self.env, self.size = env, len(seeds)
        if env.batch_size.numel() != self.size:
            raise UsageError(
                f"The factory returned an env of batch size {list(env.batch_size)}. Either return "
                "an unbatched env, or take an argument `num_envs` and return a batch of that size."
            )
        self.parts = read_groups(env)
        state = env.full_observation_spec_unbatched.get(keys.STATE, None)
        state_size = 0 if state is None else math.prod(state.shape)
        self.layout = Layout(tuple(block for block, _ in self.parts), state_size)
        self.seed(seeds)
        self.data: Any = None
        self.alive: dict[str, Tensor] = {}

    def seed(self, seeds: Sequence[int]) -> None:
        self.env.set_seed(seeds[0])

    @torch.no_grad()
    def reset(self, chosen: Tensor) -> Tensor:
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
        return self._rows(self.data, stepped=False)

    @torch.no_grad()
    def step(self, actions: Sequence[Tensor]) -> Tensor:
        for (block, origin), action in zip(self.parts, actions, strict=True):
            self._write_action(origin, self._native(block, origin, action))
        stepped = self.env.step(self.data)
        self.data = self.env.step_mdp(stepped)
        return self._rows(stepped.get(keys.NEXT), stepped=True)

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

    def _rows(self, data: TensorDictBase, stepped: bool) -> Tensor:
        terminated, truncated = self._end_flags(data)
        pieces = []
        for block, origin in self.parts:
            entries = self._block_entries(data, block, origin, stepped, truncated)
            pieces += [entries[key] for key in block.widths]
        if self.layout.state_size:
            pieces.append(self._read(data, None, keys.STATE, self.layout.state_size))
        pieces += [terminated, truncated]
        return torch.cat([piece.reshape(self.size, -1).float() for piece in pieces], -1)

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
            reward = self._read(data, None, keys.REWARD, 1)
        entries[keys.REWARD] = torch.where(before, reward, 0.0)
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

    def __init__(self, env: Any, seed: int) -> None:
        self.batch = TorchRLBatch(env, [seed])
        self.layout, self.close = self.batch.layout, self.batch.close

    def reset(self, seed: int | None) -> np.ndarray:
        if seed is not None:
            self.batch.seed([seed])
        return self.batch.reset(torch.ones(1, dtype=torch.bool))[0].numpy(force=True)

    def step(self, actions: Sequence[np.ndarray]) -> np.ndarray:
        return self.batch.step([torch.tensor(action) for action in actions])[0].numpy(force=True)

    def draw(self) -> Any:
        return self.batch.draw(0)
