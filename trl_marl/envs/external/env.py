"""Any batch of external envs as a TorchRL env: time limits, fault checks and tensors."""

import contextlib
import logging
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.random import mtrand
from tensordict import TensorDictBase
from torch import Tensor

from trl_marl import keys
from trl_marl.envs.base import RESET, TeamEnv
from trl_marl.envs.external.codec import Codec, Fault
from trl_marl.envs.external.copies import Batch
from trl_marl.envs.external.layout import Block
from trl_marl.envs.external.report import Report
from trl_marl.envs.external.rewards import pay_the_absent
from trl_marl.errors import RunError, UsageError
from trl_marl.team import ActionSpace, Group

logger = logging.getLogger(__name__)

_MOST_INFO_KEYS = 256  # of a group; an env that invents keys as it goes would fill the memory


class EnvFault(RunError):
    """An env broke its own spaces; the message names the agent, the key and the step."""


class ExternalEnv(TeamEnv):
    """A TorchRL env around the batch that ``start(seeds)`` builds, one seed for each env.

    Args:
        on_host: whether the batch takes NumPy arrays rather than tensors.
        max_steps: truncate episodes that reach this length.
        info: false to leave the envs' info out.
        needs_state: false if nothing will read the state, so that a failing one is just zero.
        shared_reward: whether the living agents of a team get copies of one reward for the team,
            which the absent ones then get too.
    """

    def __init__(
        self,
        start: Callable[[Sequence[int]], Batch],
        *,
        num_envs: int,
        seed: int,
        device: torch.device | str,
        max_steps: int | None = None,
        on_host: bool = True,
        info: bool = True,
        needs_state: bool = True,
        shared_reward: bool = False,
    ) -> None:
        generators = _OwnGenerators(cuda=not on_host and torch.device(device).type == "cuda")
        try:
            with generators.active():
                batch = start(_spread(seed, num_envs))
        except Fault as fault:
            raise UsageError(f"The env is faulty. On the first reset, {fault}.") from None
        self.batch, self.layout, self.generators = batch, batch.layout, generators
        groups = [group_of(block) for block in self.layout.blocks]
        super().__init__(
            groups, num_envs=num_envs, device=device, state_size=self.layout.state_size
        )
        self.max_steps, self.on_host = max_steps, on_host
        self.home = torch.device("cpu" if on_host else device)
        self.clock = torch.zeros(num_envs, 1, dtype=torch.long, device=self.home)
        self.needs_state, self.shared_reward = needs_state, shared_reward
        self.acting = {
            name: torch.ones(num_envs, group.size, 1, dtype=torch.bool, device=self.home)
            for name, group in self.groups.items()
        }
        self.is_closed = False
        for field in batch.first.info if info else ():
            self._admit(*field)

    @property
    def codecs(self) -> dict[str, Codec]:
        """How each group's observations and actions look to the env itself."""
        return {block.name: block.codec for block in self.layout.blocks}

    def set_progress(self, progress: float) -> None:
        with self.generators.active():
            self.batch.set_progress(progress)

    def draw(self, index: int = 0) -> np.ndarray:
        """The env's own rendering of one copy, as RGB bytes ``[height, width, 3]``."""
        advice = "Its render() must return an RGB array under render_mode='rgb_array'."
        try:
            with self.generators.active():
                frame = np.asarray(self.batch.draw(index))
        except Exception as error:  # renderers fail in many ways without a display or a package
            raise UsageError(f"The env cannot be drawn: {error!r}. {advice}") from error
        if frame.ndim != 3 or frame.shape[-1] not in (3, 4):
            raise UsageError(f"The env drew no image. {advice}")
        return np.array(frame[..., :3], dtype=np.uint8)

    def close(self, *, raise_if_closed: bool = True) -> None:
        if not self.is_closed:
            self.is_closed = True
            self.batch.close()

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            with self.generators.active():
                self.batch.seed(_spread(seed, self.num_envs))

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        chosen = None if tensordict is None else tensordict.get(RESET, None)
        if chosen is None:
            chosen = torch.ones_like(self.clock, dtype=torch.bool)
        chosen = chosen.to(self.home).view(-1, 1)
        self.clock = self.clock * ~chosen
        return self._report(self.batch.reset, self._outbound(chosen.view(-1)), chosen)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        actions = [self._outbound(action) for action in self.read_actions(tensordict).values()]
        self.clock = self.clock + 1
        return self._report(self.batch.step, actions, None)

    def _outbound(self, tensor: Tensor) -> Any:
        return tensor.numpy(force=True) if self.on_host else tensor.detach()

    def _report(
        self, call: Callable[[Any], Report], argument: Any, restarted: Tensor | None
    ) -> TensorDictBase:
        """What a step gives, or a reset of the envs ``restarted [envs, 1]``."""
        columns = self.layout.columns
        try:
            with self.generators.active():
                report = call(argument)
            rows = torch.as_tensor(report.rows, device=self.home)
            self._settle_rewards(rows, restarted)
            if not math.isfinite(rows.sum(dtype=torch.float64)):
                self._clear_unread(rows)
                self._check_finite(rows, report.state_problem)
            terminated = rows[:, columns[keys.TERMINATED,]].bool()
            truncated = rows[:, columns[keys.TRUNCATED,]].bool()
            if self.max_steps is not None:
                truncated |= self.clock >= self.max_steps
            done = terminated | truncated
            for block in self.layout.blocks:
                if block.masked:
                    self._settle_masks(block, rows, done)
        except Fault as fault:
            step = int(self.clock[fault.env])
            when = f"At step {step}" if step else "At step 0 (the reset)"
            raise EnvFault(f"{when} of env {fault.env}, {fault}.") from None

        rows, terminated, done = (part.to(self._place) for part in (rows, terminated, done))
        entries: dict[str, Any] = {
            block.name: self._block_entries(block, rows, restarted is None)
            for block in self.layout.blocks
        }
        entries |= {keys.DONE: done, keys.TERMINATED: terminated}
        entries[keys.TRUNCATED] = done & ~terminated
        if self.layout.state_size:
            entries[keys.STATE] = rows[:, columns[keys.STATE,]].contiguous()
        if report.info or report.skipped or self.info_keys.shapes:
            self._add_info(entries, report)
        for warning in (report.warnings | self.batch.first.warnings) - self.info_keys.said:
            self.info_keys.said.add(warning)
            logger.warning(warning)
        return self.pack(entries)

    def _settle_rewards(self, rows: Tensor, restarted: Tensor | None) -> None:
        views = {block.name: self.layout.views(rows, block) for block in self.layout.blocks}
        if restarted is None and not all(acted.all() for acted in self.acting.values()):
            rewards = {name: view[keys.REWARD] for name, view in views.items()}
            teams = (self.teams or [list(views)]) if self.shared_reward else None
            for name, settled in pay_the_absent(rewards, self.acting, teams).items():
                rewards[name].copy_(settled)
        for name, view in views.items():
            alive = view[keys.ALIVE].bool()
            if restarted is not None:
                alive = alive.where(restarted.unsqueeze(-1), self.acting[name])
            self.acting[name] = alive

    def _clear_unread(self, rows: Tensor) -> None:
        """Zero the NaN and infinite numbers that nothing learns from."""
        over = rows[:, self.layout.columns[keys.TERMINATED,]].bool()
        unread = [(rows[:, self.layout.columns[keys.STATE,]], over | (not self.needs_state))]
        for block in self.layout.blocks:
            views = self.layout.views(rows, block)
            gone = over.unsqueeze(-1) | ~views[keys.ALIVE].bool()
            unread += [(views[key], gone) for key in views.keys() - {keys.ALIVE, keys.REWARD}]
        for numbers, mask in unread:
            numbers.masked_fill_(mask & ~numbers.isfinite(), 0)

    def _check_finite(self, rows: Tensor, state_problem: str | None) -> None:
        for env, column in (~rows.isfinite()).nonzero()[:1].tolist():
            agent, key = self.layout.locate(column)
            problem = "is NaN" if rows[env, column].isnan() else "is infinite (as a float32)"
            if key == keys.STATE:
                problem = (
                    f"{state_problem or problem}. Correct it, or set task.state=false, so that "
                    "critics read the joined observations"
                )
            raise Fault(agent, key, problem, env)

    def _add_info(self, entries: dict[str, Any], report: Report) -> None:
        known = self.info_keys
        for path, reason in report.skipped.items():
            known.skip(path, reason)
        for group, path, shape in report.info:
            if known.shapes.get((group, path)) != shape and known.can_grow:
                self._admit(group, path, shape)
        for (group, path), shape in known.shapes.items():
            table = report.info.get((group, path, shape))
            if table is None:
                table = np.full((*self._group_sizes[group], *shape), np.nan, np.float32)
            values = torch.as_tensor(table, device=self._place)
            given = values.isfinite()
            _put(entries[group], (keys.INFO, *path), values.where(given, 0))
            _put(entries[group], (keys.HAS_INFO, *path), given)

    def _admit(self, group: str, path: tuple[str, ...], shape: tuple[int, ...]) -> None:
        known = self.info_keys
        others = [other for owner, other in known.shapes if owner == group]
        if any(other[: len(path)] == path[: len(other)] for other in others):
            known.skip(path, "changes its shape, so only the values of the first shape count")
        elif len(others) >= _MOST_INFO_KEYS:
            known.skip(["..."], f"stands for all after the first {_MOST_INFO_KEYS} keys")
        else:
            self.declare_info(group, path, shape)

    def _settle_masks(self, block: Block, rows: Tensor, done: Tensor) -> None:
        """An agent that must act needs a legal action. One that need not is given some."""
        views = self.layout.views(rows, block)
        acts = views[keys.ALIVE].bool() & ~done.unsqueeze(-1)
        for mask in views[keys.ACTION_MASK].split(block.codec.action.choices, -1):
            stuck = ~mask.bool().any(-1, keepdim=True)
            if (stuck & acts).any():
                env, agent, _ = (stuck & acts).nonzero()[0].tolist()
                problem = "leaves no legal action, though the agent is alive"
                raise Fault(block.agents[agent], keys.ACTION_MASK, problem, env)
            mask[..., :1] += stuck

    def _block_entries(self, block: Block, rows: Tensor, with_rewards: bool) -> dict[str, Any]:
        entries = {
            key: view.bool() if key in (keys.ALIVE, keys.ACTION_MASK) else view.contiguous()
            for key, view in self.layout.views(rows, block).items()
            if with_rewards or key != keys.REWARD
        }
        leaves = block.codec.leaves
        if leaves[0].name or self.groups[block.name].observation_images:
            parts = entries[keys.OBSERVATION].split([leaf.size for leaf in leaves], -1)
            entries[keys.OBSERVATION] = {}
            for leaf, part in zip(leaves, parts, strict=True):
                part = part.to(torch.uint8) if leaf.is_bytes else part.contiguous()
                _put(entries, leaf.key.split("."), part.unflatten(-1, leaf.encoded_shape))
        return entries


class _OwnGenerators:
    """A private state of the global generators, for envs that draw from those."""

    def __init__(self, cuda: bool) -> None:
        self.access: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
            (random.getstate, random.setstate),
            (torch.get_rng_state, torch.set_rng_state),
        ]
        if cuda:
            self.access.append((torch.cuda.get_rng_state_all, torch.cuda.set_rng_state_all))
        self.states = [get() for get, _ in self.access]
        self.bits = np.random.MT19937(0)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        # Copying NumPy's state is slow, so its bit generator is exchanged instead.
        outside_bits, outside = mtrand.get_bit_generator(), np.random.get_state(legacy=False)
        mtrand.set_bit_generator(self.bits)
        self._swap()
        try:
            yield
        finally:
            self._swap()
            mtrand.set_bit_generator(outside_bits)
            if outside["has_gauss"]:  # the exchange drops a normal draw that was kept for later
                np.random.set_state(outside)

    def _swap(self) -> None:
        for i, (get, put) in enumerate(self.access):
            state, self.states[i] = self.states[i], get()
            put(state)


def _put(holder: dict[str, Any], path: Sequence[str], value: Tensor) -> None:
    for parent in path[:-1]:
        holder = holder.setdefault(parent, {})
    holder[path[-1]] = value


def _spread(seed: int, count: int) -> list[int]:
    """Unrelated seeds: with ``seed + i``, the runs of seeds 0 and 1 would share most episodes."""
    return (np.random.SeedSequence(seed).generate_state(count) >> 1).tolist()


def group_of(block: Block) -> Group:
    action, leaves = block.codec.action, block.codec.leaves
    shape = leaves[0].encoded_shape
    low, high = (tuple(torch.tensor(side).tolist()) for side in (action.low, action.high))
    return Group(
        name=block.name,
        agents=tuple(map(str, block.agents)),
        observation_size=block.codec.observation_size,
        action=ActionSpace(action.kind, action.choices, low, high),  # type: ignore[arg-type]
        has_action_mask=block.masked,
        has_alive=True,
        state_size=block.state_size,
        observation_fields=tuple((leaf.name, leaf.encoded_shape) for leaf in leaves if leaf.name),
        observation_shape=shape if not leaves[0].name and len(shape) > 1 else (),
        observation_bytes=tuple(leaf.name or keys.OBSERVATION for leaf in leaves if leaf.is_bytes),
    )
